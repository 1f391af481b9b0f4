"""When an error on a fast route is certainly one that the stock build would report too.

A fast route leaves out headers and declarations, and gives host code to another compiler. An
error is the author's only if none of that can explain it. In doubt, a slower route decides.
"""

import re

from kbench.build.fast.cxx.split import Half
from kbench.build.messages import Error

# What GCC and nvcc's front end both refuse.
_PLAIN_HOST_ERROR = re.compile(
    r"was not declared|has no member named|is not a member of|has not been declared"
    r"|does not name a type|no matching function|(cannot|could not) convert|invalid conversion"
    r"|too (few|many) arguments|no match for|invalid operands|read-only|^expected |lvalue required"
    r"|missing terminating|^stray |^redeclaration of|^conflicting declaration|request for member"
    r"|cannot be used as a function|invalid types|call of overloaded '(min|max)\(|^macro "
    r"|invalid initialization|cannot bind|not usable in a constant|not a constant expression"
)
# What depends on no declaration, or only on nvcc's own rules.
_PLAIN_NVCC_ERROR = re.compile(
    r"""^expected (a|an) ("[;)}\]]"|declaration)|missing closing quote|unrecognized token"""
    r"|has already been declared in the current scope|must be configured|cannot be configured"
    r"|calling a __(host|device)__ function|too (few|many) arguments in function call"
    r"|must be a modifiable lvalue|Unknown option|Unsupported gpu architecture|missing terminating"
    r"|is incompatible with parameter of type|unterminated "
)
# Names that nvcc declares for host code as well.
_NVCC_NAME = re.compile(
    r"__\w+|(thread|block)Idx|(block|grid)Dim|warpSize|atomic[A-Z]\w*|u?(ll)?(min|max)|cuda|cub"
    r"|thrust|nvcuda|wmma|curand\w*|RestrictPtrTraits|kbench\w*|(rcbrt|(sin|cos|sincos)pi|erfc?inv"
    r"|erfcx|normcdf(inv)?|rhypot|r?norm[34]?d?|fdivide|cyl_bessel_i[01])f?"
)
_LIBRARY = re.compile(
    r"\b(std|at|c10|torch|thrust|cuda) *::|\b(C10|AT|TORCH|CUDA_KERNEL)_|\bnamespace\b"
)
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined')
_LOOKUP = re.compile(
    r"not a template|type name|namespace name|incomplete type|has no member|Unresolved"
)
_NAME = re.compile(r"[A-Za-z_]\w*")


def host_error_is_authors(error: Error, half: Half, line: str) -> bool:
    """For an error that the host half has against all of torch's headers."""
    if error.place is None or not _PLAIN_HOST_ERROR.search(error.text):
        return False
    if not error.direct and not any("in expansion of macro" in note for note in error.notes):
        return False
    names = {name for quoted in error.quoted for name in _NAME.findall(quoted)}
    if "*" in half.missing_names or names & half.missing_names:
        return False
    if "declared" in error.text or "name a type" in error.text:
        unknown = set(_NAME.findall(error.quoted[0])) if error.quoted else set()
        return not any(map(_NVCC_NAME.fullmatch, unknown)) and "using" not in half.missing_text
    # GCC insists on `template` and `typename` where nvcc supplies them.
    if (
        error.text.startswith("expected")
        and re.search(r"(\.|->|::) *\w+ *<", line)
        and "';'" not in error.text
    ):
        return False
    if any("previous" in note for note in error.notes) and not line[:1].isspace():
        return False  # it may clash with a header that its file does not include
    conversion = names & {"Half", "BFloat16"} and names & {"__half", "__nv_bfloat16"}
    return not conversion and "kbench_kernel" not in line and "RestrictPtrTraits" not in line


def undefined_name(error: Error) -> str | None:
    match = _UNDEFINED.fullmatch(error.text)
    return match[1] if match else None


def device_error_is_authors(error: Error, half: Half, line: str) -> bool:
    """For an error in the device half. An undefined name must also be unknown to torch."""
    if error.place is None:
        return not _LOOKUP.search(error.text)  # from ptxas, or about a flag
    if name := undefined_name(error):
        return not half.missing_names & {name, "*"}
    if not error.direct or half.missing_names & {*_NAME.findall(line), "*"}:
        return False
    if "calling a __host__ function" in error.text:
        return True
    member = re.match(r'(class|namespace) "(?!std|cuda|thrust|c10|at).*" has no member', error.text)
    return bool(member) or not (_LOOKUP.search(error.text) or _LIBRARY.search(line))


def whole_file_error_is_authors(error: Error, line: str) -> bool:
    """For an error that nvcc has in a whole file with the light header."""
    syntax = error.text.startswith("expected")
    if syntax and re.search(r"\b[A-Z][A-Z0-9]+_[A-Z_0-9]+\b", line):  # a missing macro, perhaps
        return False
    return bool(_PLAIN_NVCC_ERROR.search(error.text))
