"""Errors name packages that pip can find, which shardloader's own extras are not."""

import configparser
import re
import shlex
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from shardloader import ConfigError, debug, pipes
from shardloader.columns.dtypes import bfloat16
from shardloader.prep.encode.chat.template import _transformers
from shardloader.wording import PACKAGES, install_hint

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.parametrize("feature", PACKAGES)
def test_a_hint_is_a_command_that_installs_the_packages_of_the_extra(feature):
    command = install_hint(feature).removeprefix("run: ")
    # Outside quotes, a shell would take these for a redirection or a pattern.
    assert not re.search(r"[<>\[]", re.sub('"[^"]*"', "", command))
    pip, install, *packages = shlex.split(command)
    assert (pip, install) == ("pip", "install")
    assert "shardloader" not in [Requirement(package).name for package in packages]

    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    extras = {"bfloat16": "ml_dtypes", "hub": "huggingface_hub", **setup["options.extras_require"]}
    assert packages == extras[feature].split()


def test_no_other_code_words_a_hint_of_its_own():
    sources = (CHECKOUT / "shardloader").rglob("*.py")
    hint = re.compile(r"pip install|shardloader\[")
    found = [path.name for path in sources if hint.search(path.read_text())]
    assert found == ["wording.py"]


@pytest.mark.parametrize(
    ("module", "feature", "use"),
    [
        ("ml_dtypes", "bfloat16", bfloat16),
        ("transformers", "chat", _transformers),
        ("networkx", "viz", lambda: debug.to_networkx(pipes.iterable([]))),
    ],
)
def test_the_error_for_a_missing_package_ends_with_its_hint(module, feature, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises((ConfigError, ImportError), match=re.escape(install_hint(feature)) + "$"):
        use()
