"""Every relative link, anchor and repository path in the tracked Markdown files points at something that exists."""

import re
import subprocess
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.paths import ROOT

TRACKED = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
PAGES = [name for name in TRACKED if name.endswith(".md")]
TOP_FOLDERS = {name.split("/")[0] for name in TRACKED if "/" in name}


@cache
def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def all_tokens(page):
    return [token for block in parse(page) for token in (block, *(block.children or ()))]


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    tokens, counts, result = parse(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            result.add(f"{slug}-{counts[slug]}" if counts[slug] else slug)
            counts[slug] += 1
    return result


def broken_links(page):
    targets = []
    for token in all_tokens(page):
        targets += [token.attrs[name] for name in ("href", "src") if name in token.attrs]
        if token.type in ("html_block", "html_inline"):
            targets += re.findall(r'(?:href|src)="([^"]+)"', token.content)
    return [target for target in targets if not resolves(page, urlsplit(target))]


def resolves(page, url):
    if url.scheme or url.netloc:
        return True
    path = page.parent / unquote(url.path) if url.path else page
    if url.fragment and path.suffix == ".md":
        return path.exists() and unquote(url.fragment) in anchors(path)
    return path.exists()


def missing_paths(page):
    """Return the words in backticks that start with one of the repository's folders and match no file."""
    words = [word for token in all_tokens(page) if token.type == "code_inline" for word in token.content.split()]
    # A word with capitals, braces or dots for a name, such as tests/models/FAMILY, is a pattern for the reader.
    paths = [word.split(":")[0].rstrip("/") for word in words if "/" in word and word.split("/")[0] in TOP_FOLDERS]
    literal = [path for path in paths if not re.search(r"/[A-Z_]{2,}(/|$|\.py)|[{<]|\.\.\.", path)]
    # A guide may tell the reader to create a file, whose path is then the first line of a code block.
    fences = [token.content for token in parse(page) if token.type == "fence"]
    created = [Path(match[1]) for code in fences if (match := re.match(r"# (\S+)\n", code))]
    return [path for path in literal if not any(ROOT.glob(path)) and not any(f.is_relative_to(path) for f in created)]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(ROOT / page) == []


@pytest.mark.parametrize("page", PAGES)
def test_repository_paths_exist(page):
    assert missing_paths(ROOT / page) == []


def test_stale_links_and_paths_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `/v1/x` route\n\n"
        '[a](#the-v1x-route) [b](page.md#gone) [c](gone.md) [d](https://example.com/gone) <img src="gone.png">\n\n'
        "`omnirt/cli/main.py` `omnirt/cli/*.py` `omnirt/models/NAME` `pytest tests/gone.py::test_it`\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.md", "gone.png"]
    assert missing_paths(page) == ["tests/gone.py"]
