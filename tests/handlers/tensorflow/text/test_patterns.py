import numpy as np
import tensorflow as tf

from oracle import Row, table

TEXTS = ["Hello,  World! ", "", "[a-z]\\ 12.5%\t日本", ",a,,b,", "aaa", "<br />x<br />"]
MORE = [[np.array([], object)], [[""]]]
KERAS_PUNCTUATION = r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']'
raw, strings = tf.raw_ops, tf.strings


def replacing(name, *forms):
    function = lambda x: [strings.regex_replace(x, *form) for form in forms]
    return Row(name, function, TEXTS, more=MORE, min_opset=20)


ROWS = [
    Row(
        "match",
        lambda x: [strings.regex_full_match(x, p) for p in ("a*", r".*\d.*")],
        TEXTS,
        more=MORE,
        min_opset=20,
    ),
    Row("match_input", lambda x: raw.RegexFullMatch(input=x, pattern="[A-Z].*"), TEXTS, min_opset=20),
    Row("strip", strings.strip, [*TEXTS, " \t\n a \t b\v\f \r", " \t ", "\u00a0x"], more=MORE, min_opset=20),
    replacing("replace_text", ("<br />", " "), ("aa", "b"), (r"\.", ""), (",", ";", False)),
    replacing("replace_characters", (r"\d", "#"), ("[a-c日]", "")),
    replacing("replace_runs", (r"\s+", " "), ("[,a]+", "-"), ("l+", "")),
    replacing("strip_punctuation", (KERAS_PUNCTUATION, "")),
    Row("replace_input", lambda x: raw.RegexReplace(input=x, pattern="a", rewrite="bb"), TEXTS, min_opset=20),
    Row(
        "replace_groups",
        lambda x: strings.regex_replace(x, "(a|b)", r"\1"),
        TEXTS,
        refused="plain text|opset 20",
    ),
    Row(
        "length",
        lambda x: [strings.length(x), strings.length(x, "UTF8_CHAR")],
        [*TEXTS, "é\n" * 3000],
        more=MORE,
        min_opset=20,
    ),
]
test_rows = table(ROWS)
