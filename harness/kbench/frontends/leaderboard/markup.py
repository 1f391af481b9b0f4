"""A stranger's text in a page. Every part of it is escaped."""

import re

from markupsafe import Markup

from kbench.schema import text

# No space may touch a backtick from inside, so the linker's `name' starts no span.
_CODE = re.compile(r"(?<!`)`(?!\s)([^`\n]{1,200})(?<!\s)`(?!`)")
_JOINT = re.compile(r"(?<=[_/.:@])(?=[^\W_])|(?<=[a-z])(?=[A-Z])")


def prose(words: str) -> Markup:
    """With `code` set as code."""
    parts = _CODE.split(text.printable(words))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if i % 2 else part for i, part in enumerate(parts))


def breakable(name: str) -> Markup:
    """A name that wraps between its words."""
    return Markup("<wbr>").join(_JOINT.split(text.printable(name)))


def kernel_name(signature: str) -> str:
    """`ops::scale` from `void ops::(anonymous namespace)::scale<float>(float*)`."""
    plain = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", plain, maxsplit=1)[0] or signature
