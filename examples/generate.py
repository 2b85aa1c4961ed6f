"""Continue a text with a folder of `--task text-generation`: python examples/generate.py FOLDER PROMPT"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or else the library reports its usage

import onnxruntime_genai as genai

NEW_TOKENS = 24

folder, prompt = sys.argv[1:]
model = genai.Model(folder)
tokenizer = genai.Tokenizer(model)
tokenizer.update_options(add_special_tokens="true")  # most models need their start token
ids = tokenizer.encode(prompt)

settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=len(ids) + NEW_TOKENS)
generator = genai.Generator(model, settings)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))
