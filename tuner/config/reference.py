"""How a repository on Hugging Face is named: as OWNER/NAME[:QUANT], or by a page's address."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from spectune.runtime.errors import ConfigError

_SITE = re.compile(r"((https?://)?(www\.)?(huggingface\.co|hf\.co)/|hf://)", re.IGNORECASE)
_REFERENCE = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<quantisation>\w[\w-]*))?"
    r"(/(?P<view>tree|blob|resolve)/(?P<revision>[^/]+)(/(?P<path>.+?))?)?/?",
    re.ASCII,
)


class Reference(NamedTuple):
    name: str
    quantisation: str = ""
    file: str | None = None


def is_address(text: str) -> bool:
    return "://" in text and bool(_SITE.match(text))


def parse_reference(text: str) -> Reference:
    """A folder's page names the quantisation that the folder is for.

    >>> parse_reference("hf.co/ann/m-GGUF:q4_0")
    Reference(name='ann/m-GGUF', quantisation='Q4_0', file=None)
    >>> parse_reference("https://huggingface.co/ann/m-GGUF/resolve/main/a%2Bb.gguf?download=true")
    Reference(name='ann/m-GGUF', quantisation='', file='a+b.gguf')
    """
    address, _, query = text.strip().partition("#")[0].partition("?")
    if site := _SITE.match(address):
        address = address[site.end() :]
    parsed = _REFERENCE.fullmatch(address)
    if not parsed:
        raise ConfigError(
            f"{text!r} is not a model reference: write OWNER/NAME[:QUANT], or the address of the "
            "model's page on huggingface.co."
        )
    if parsed["revision"] not in (None, "main"):
        raise ConfigError(f"{text!r} names a revision, and only main is fetched.")
    path = unquote(parsed["path"] or "")
    if ".." in path.split("/") or path.startswith("/"):
        raise ConfigError(f"{text!r} names no file of its repository.")
    quantisation = parsed["quantisation"] or ""
    file = next(iter(parse_qs(query).get("show_file_info", [])), None)
    if path.endswith(".gguf"):
        file = path
    elif parsed["view"] == "tree" and re.fullmatch(r"\w[\w-]*", path):
        quantisation = path
    if file and not (file.endswith(".gguf") and ".." not in file.split("/") and file[0] != "/"):
        file = None
    return Reference(parsed["name"], quantisation.upper(), file)
