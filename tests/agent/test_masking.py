"""No secret comes through, wherever writes split it, and nothing else is changed or delayed."""

import json
import os
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.streams import split

from prefect_horovod.agent.runtime.masking import MASK, Masker, looks_secret, mask, secret_values

# With so few letters, secrets often overlap each other and themselves.
SECRETS = st.lists(st.text("abé", min_size=1, max_size=5), min_size=1, max_size=3)
OUTPUT = st.text("abé\n", max_size=40).map(str.encode)
AWKWARD = """it's "$HOME" `id` \\ é\ttab\nand a second line"""


def outside(secrets, output):
    """The bytes that belong to no occurrence of a secret, found the slow way."""
    hidden = {
        start + offset
        for secret in map(str.encode, secrets)
        for start in range(len(output))
        if output.startswith(secret, start)
        for offset in range(len(secret))
    }
    return bytes(byte for place, byte in enumerate(output) if place not in hidden)


@settings(max_examples=400)
@given(SECRETS, OUTPUT, st.data())
def test_exactly_the_secrets_are_taken_out_however_writes_fall(secrets, output, data):
    whole, piecemeal = Masker(secrets), Masker(secrets)
    masked = b"".join(map(piecemeal.feed, data.draw(split(output)))) + piecemeal.flush()
    assert masked == whole.feed(output) + whole.flush()
    assert masked.replace(MASK, b"") == outside(secrets, output)


def test_only_what_may_be_a_secret_is_held_back():
    masker = Masker(["hunter22"])
    assert masker.feed(b"\xff 50%\rhunt") == b"\xff 50%\r"
    assert masker.held == 4
    assert masker.feed(b"ing hunter22") == b"hunting " + MASK


@pytest.mark.parametrize("secret", [AWKWARD, AWKWARD.split("\t")[0], "it's not quoted", "caf\udce9 au lait"])
def test_a_secret_is_masked_in_the_ways_that_scripts_print_it(secret):
    printed = [secret, repr(secret), ascii(secret), repr(os.fsencode(secret)), json.dumps(secret)]
    printed += [shlex.quote(secret), json.dumps(secret, ensure_ascii=False)]
    for shell, command in [
        ("bash", "export -p"),
        ("bash", "set"),
        ("bash", 'set -x; : "$S"'),
        ("sh", "export -p"),
    ]:
        done = subprocess.run([shell, "-c", command], env={"S": secret}, capture_output=True)
        printed.append(os.fsdecode(done.stdout + done.stderr))
    word = max(("HOME", "quoted", "lait"), key=secret.count)
    assert all(word in text for text in printed)
    assert [masked for text in printed if word in (masked := mask(text, [secret]))] == []


def test_each_line_of_a_key_is_masked_also_when_a_logger_comes_between():
    assert mask("I AAAAC3NzaC1l\nI ZDI1NTE5AAAA\n", ["AAAAC3NzaC1l\nZDI1NTE5AAAA"]) == "I ********\n" * 2


@pytest.mark.parametrize(
    ("variable", "is_secret"),
    [
        ("SORT_KEY=created_at", False),
        ("MONITOR_KEY=eval_samples_per_second", False),
        ("PAD_TOKEN=[PAD]", False),
        ("WATCH_KEY=acc", False),
        ("TOKEN_CACHE=/scratch", False),
        ("PASSWORD_FILE=/run/secrets/db", False),
        ("SSH_AUTH_SOCK=/tmp/ssh-XXXXabcd/agent.7", False),
        ("COSMOS_PRIMARY_KEY=C2y6yDjf5R+ob0N8A7Cgv30VRDJIWEHL", True),
        ("AWS_SECRET_ACCESS_KEY=/wJalrXUtnFEMI/K7MDENG/bPxRfiCY", True),
        ("STRIPE_KEY=sk_1234", True),
        ("MYSQL_PWD=hunter22", True),
        ("PGPASSWORD=loss", True),
    ],
)
def test_what_a_name_and_a_value_say_together(variable, is_secret):
    assert looks_secret(*variable.split("=")) is is_secret


def test_a_variable_is_secret_if_it_is_declared_or_its_name_says_so():
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "db_password", "WANDB_API_KEY"):
        assert looks_secret(name, "abcdefgh")
    env = {
        "MAX_TOKENS": "4096",
        "TOKENIZERS_PARALLELISM": "some",
        "USE_TOKEN": "true",
        "PIN": "12",
        "NONE": "",
    }
    assert secret_values(env, ["PIN", "NONE"]) == ["12"]
