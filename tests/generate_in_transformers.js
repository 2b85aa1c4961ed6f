// Continue prompts as one batch with each folder, and print the texts and the ids as JSON.
const { env, pipeline } = require("@huggingface/transformers");

env.allowRemoteModels = false;
const { folders, prompts, steps } = JSON.parse(process.argv[2]);

async function continued(folder) {
  const generate = await pipeline("text-generation", folder, { subfolder: "" });
  const [{ generated_text: text }] = await generate(prompts[0], { max_new_tokens: steps });
  generate.tokenizer.padding_side = "left";
  const inputs = generate.tokenizer(prompts, { padding: true });
  const ids = await generate.model.generate({ ...inputs, max_new_tokens: steps });
  return { text, ids: ids.tolist().map((row) => row.map(Number)) };
}

Promise.all(folders.map(continued)).then((results) => console.log(JSON.stringify(results)));
