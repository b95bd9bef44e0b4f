"""A config is stored without its secrets. A saved value keeps them, with a warning, and nothing prints them."""

import argparse
import os
import pathlib
import sys
import time

import omegaconf
import pytest
import torch
from omegaconf import OmegaConf
from typer.testing import CliRunner

import tensorkeep
from tensorkeep.cli.main import app

MADE_UP = "n0tReal"
LONG = MADE_UP * 6

SECRETS = [
    *({name: MADE_UP} for name in ["groq_key", "GITHUB_PAT", "acme_token", "cookies", "slack_hook", "basicAuth"]),
    {"judge_key": LONG},
    {"judge": {"key": LONG}},
    {"wandb": {"key": MADE_UP}},
    {"storage_options": {"key": MADE_UP, "anon": False}},
    {"password": MADE_UP.encode()},
    {"password": MADE_UP + "\udce9"},
    {"env": [{"name": "HF_TOKEN", "value": MADE_UP}]},
    {"mixture": {f"https://me:{MADE_UP}@host.invalid/a": 0.5, f"https://you:{MADE_UP}@host.invalid/a": 0.5}},
    *(
        {"setting": value}
        for value in [
            f"mysql://me:a/b#c?{MADE_UP}@host/db",
            f"mysql://me:12/{MADE_UP}@host/db",
            f"https://me:a@b/{MADE_UP}@host.invalid/set",
            f"https://me:12/{MADE_UP}@host.invalid/set",
            f"redis://:{MADE_UP}@host:6379",
            f"me:{MADE_UP}@tcp(host:3306)/db",
            pathlib.PurePosixPath(f"/data/hf_{LONG}"),
            "https://hooks." + f"slack.com/services/T0/B0/{MADE_UP}",
            "https://discord" + f".com/api/webhooks/1/{MADE_UP}",
            f"https://api.telegram.org/bot1:{MADE_UP}/sendMessage",
            f"Cookie: theme=dark; id={MADE_UP}",
            f"Bearer {MADE_UP}",
            f"curl -H X-Api-Key:{MADE_UP} host",
            f"wandb login {LONG}",
            f'{{"judge": "{{\\"api_key\\": \\"{MADE_UP}\\"}}"}}',
            f"curl -u me:{MADE_UP} host",
            f"password = {MADE_UP}",
            f'{{"api_keys": ["a", "{MADE_UP}"]}}',
            "-----BEGIN RSA " + f"PRIVATE KEY-----\n{MADE_UP}\n",
            *(start + LONG for start in ["AI" + "za", "xox" + "b-", "gsk" + "_", "ey" + "Jabcdefgh.ab."]),
            ["SOLVER.LR", 0.1, "HUB.TOKEN", MADE_UP],
            ["password", MADE_UP],
            ["--api-keys", MADE_UP, MADE_UP, "--lr", "1"],
            ["--user", f"me:{MADE_UP}"],
            [f"+db.password=two {MADE_UP}"],
            [("Authorization", MADE_UP)],
        ]
    ),
]
SETTINGS = {
    "target_token": "s3cr3t",
    "yes_token": "Yes",
    "control_token": "SUMMARIZE",
    "rule": "val_loss:min, after login succeeds",
    "tool_token": "<tool>",
    "image_key": "jpg",
    "cache_key": "0123456789abcdef0123",
    "auth_type": "basic",
    "use_auth_token": "true",
    "columns": ["token", "label", "key", "value"],
    "arguments": ["--use-auth-token", "--lr", "0.1", "--target-token", "cat"],
    "sources": ["s3://bucket/run@best", "http://host:80/a@b", "git@host.invalid:me/a.git", "image:tag@sha256:ab"],
    "code": "https://host.invalid/me/hooks/train.py",
    "prompt": "Bearer of bad news",
}


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in (0, 1) and result.stdout
    return result.output


def saved(folder, config):
    with tensorkeep.Run(folder, config=config) as run:
        run.track(progress={"seen": 0})
        run.save(run.resume() + 1)
    return run.latest


@pytest.mark.parametrize("config", SECRETS, ids=lambda config: ascii(config)[:50])
def test_a_secret_is_left_out_of_a_config_and_kept_but_not_printed_in_a_value(config, file, tmp_path):
    tensorkeep.save({"args": {}}, other := tmp_path / "other.safetensors", config=config)
    assert MADE_UP not in str(tensorkeep.Checkpoint(other).config.to_dict()) + repr(tensorkeep.Config(config))

    with pytest.warns(tensorkeep.UsageWarning, match="look like secrets") as caught:
        tensorkeep.save({"args": config}, file)
    assert tensorkeep.load(file) == {"args": config}
    outputs = [str(caught[0].message), printed("show", file, "--all"), printed("show", file, "--json")]
    outputs += [printed("show", file, "--part", f"args/{next(iter(config))}"), printed("diff", other, file, "--all")]
    assert MADE_UP not in "".join(outputs)


def test_settings_are_no_secrets(file):
    tensorkeep.save(
        SETTINGS | {"vocabulary": {"password": 0} | {str(n): n for n in range(2000)}}, file, config=SETTINGS
    )
    assert tensorkeep.Checkpoint(file).config == SETTINGS


def test_a_changed_token_setting_is_noticed_and_a_changed_secret_is_not(folder):
    saved(folder, {"target_token": "cat", "launch": f"eval --hf-token {MADE_UP}"})
    saved(folder, {"target_token": "cat", "launch": "eval --hf-token other"})
    with pytest.warns(tensorkeep.ConfigChanged, match=r"(?s)saved 'cat', now 'dog'.*launch"):
        saved(folder, {"target_token": "dog", "launch": "eval --hf-token other --fast"})


def test_a_config_that_was_redacted_by_other_rules(folder, monkeypatch):
    monkeypatch.setenv("WIDTH", "8")
    as_stored = {"target_token": "<redacted>", "argv": ["--yes-token", "<redacted>"], "comet_key": MADE_UP, "width": 8}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("tensorkeep.values.settings.redacted", lambda node: node)
        old = saved(folder, as_stored)
    saved(other := folder.with_name("other"), {"lr": 1})
    outputs = [printed("show", folder), printed("show", folder, "--json"), printed("diff", folder, other)]
    assert MADE_UP not in "".join([*outputs, printed("ls", folder, other, "--json"), old._repr_html_()])
    now = {"target_token": "it's", "argv": ["--yes-token", "yes"], "width": "${oc.decode:${oc.env:WIDTH}}"}
    saved(folder, OmegaConf.create(as_stored | now))


def test_the_command_line_and_the_values_of_secret_variables(folder, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "x" + MADE_UP * 2)
    monkeypatch.setattr(sys, "argv", ["train.py", "--judge", "x" + MADE_UP * 2, "--neptune-key", MADE_UP, "--lr", "1"])
    checkpoint = saved(folder, {"judge": os.environ["JUDGE_API_KEY"]})
    assert checkpoint.config == {"judge": "<redacted>"}
    assert checkpoint.provenance.command[1:] == ["--judge", "<redacted>", "--neptune-key", "<redacted>", "--lr", "1"]


@pytest.mark.parametrize(
    "wrap", [lambda config: config, tensorkeep.Config, lambda config: dict(config.items_ex(False))]
)
def test_what_omegaconf_takes_from_the_environment_is_not_stored(file, monkeypatch, wrap):
    monkeypatch.setenv("PLAIN", MADE_UP)
    whole = {"home": "${oc.env:PLAIN}", "lr": 0.1}
    whole["part"] = {"data": ["${home}/a"], "lr": "${lr}", "unset": "${oc.env:NO_SUCH_VARIABLE,b}", "later": "???"}
    config = OmegaConf.create(whole)
    tensorkeep.save({}, file, config=wrap(config))
    stored = tensorkeep.Checkpoint(file).config.part
    assert stored == {"data": ["${oc.env:PLAIN}/a"], "lr": 0.1, "unset": "b", "later": "???"}
    assert MADE_UP.encode() not in file.read_bytes()


def test_any_resolver_may_read_the_environment(file, monkeypatch):
    monkeypatch.setenv("PLAIN", MADE_UP)
    register = getattr(OmegaConf, "register_resolver" if omegaconf.__version__ >= "2.4" else "register_new_resolver")
    register("shout", lambda name: os.getenv(name).upper())
    try:
        tensorkeep.save({}, file, config=OmegaConf.create({"a": "${shout:PLAIN}", "b": "${.a}!"}))
    finally:
        OmegaConf.clear_resolver("shout")
    assert tensorkeep.Checkpoint(file).config == {"a": "${shout:PLAIN}", "b": "${shout:PLAIN}!"}


def test_a_bundle_is_built_from_the_environment_and_saved_without_it(file, monkeypatch):
    class Judge(tensorkeep.Bundle):
        def build(self, config):
            self.head = torch.nn.Linear(1, 1)

    monkeypatch.setenv("PLAIN", MADE_UP)
    judge = Judge(OmegaConf.create({"login": "${oc.env:PLAIN}"}))
    judge.save(file)
    assert judge.config.login == MADE_UP and MADE_UP.encode() not in file.read_bytes()
    with pytest.warns(tensorkeep.StateWarning, match="does not hold the setting 'login'"):
        Judge.from_checkpoint(file)


def test_a_run_warns_once_of_each_part_with_a_secret(folder):
    with tensorkeep.Run(folder, save_every=1) as run, pytest.warns(tensorkeep.UsageWarning) as caught:
        run.track(args=argparse.Namespace(hf_token=MADE_UP))
        for _ in run.steps(3):
            pass
        run.save(4, state={"rows": [{"api_key": MADE_UP, "n": n} for n in range(2000)]})
    assert [str(warning.message).splitlines()[1].strip()[:4] for warning in caught] == ["args", "rows"]
    assert MADE_UP not in printed("show", folder, "--all") + printed("show", folder, "--json")


def test_a_changed_secret_in_a_value_is_a_difference(tmp_path):
    for name in "ab":
        with pytest.warns(tensorkeep.UsageWarning):
            tensorkeep.save({"password": MADE_UP + name}, tmp_path / name)
    assert "password  '<redacted>'  '<redacted>'" in printed("diff", tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    "unit",
    ["a", "a=", "x_key=", "token=a ", 'token="', "token=[", "://", "://a:", "a:", "a:b@", "eyJ-", "1", "--a ", " -u a"],
)
def test_redaction_takes_linear_time(file, unit):
    def seconds(count):
        start = time.process_time()
        tensorkeep.save({}, file, config={"text": "https://" + unit * count, "more": unit * count})
        return time.process_time() - start

    assert seconds(40_000) < 40 * seconds(4_000) + 0.5
