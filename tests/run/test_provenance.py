import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import run_python

import tensorkeep

SCRIPT = "import sys, tensorkeep\ntensorkeep.Run(sys.argv[1]).save(1, state={'x': 1})\n"


def test_git_and_the_command_line_without_their_secrets(tmp_path, folder):
    (project := tmp_path / "project").mkdir()
    (script := project / "train.py").write_text("")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (
        "init -b work",
        "remote add origin https://me:s3cr3t1@example.com/a.git",
        "add .",
        "commit -m first",
    ):
        subprocess.run(["git", *identity, *command.split()], cwd=project, check=True, capture_output=True)
    script.write_text(SCRIPT)
    arguments = [
        "--hf-token=s3cr3t2",
        "--api_key",
        "s3cr3t3",
        "db.password=s3cr3t4 b",
        "--max-tokens",
        "5",
        "--pad-token=<pad>",
    ]
    subprocess.run(
        [sys.executable, script, folder, *arguments], cwd=tmp_path, check=True, env=os.environ | {"ANY": "s3cr3t5"}
    )
    provenance = tensorkeep.Checkpoint(folder).provenance
    assert (provenance.git.branch, provenance.git.dirty, provenance.git.status) == ("work", True, " M train.py")
    assert (len(provenance.git.commit), provenance.versions.torch, provenance.world_size) == (40, torch.__version__, 1)
    assert provenance.command[-3:] == arguments[-3:]
    assert not [path for path in folder.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


@pytest.mark.parametrize("git", [None, "#!/bin/sh\nexit 1\n"])
def test_no_git_is_fine(tmp_path, folder, monkeypatch, git):
    monkeypatch.setenv("PATH", str(tmp_path))
    if git:
        (tmp_path / "git").write_text(git)
        (tmp_path / "git").chmod(0o755)
    tensorkeep.Run(folder).save(1, state={"x": 1}, block=True)
    assert tensorkeep.Checkpoint(folder).provenance.git is None


SECRETS = {
    **dict.fromkeys(
        ["hf_token", "token", "use_auth_token", "apiKey", "WANDB_API_KEY", "aws_secret_access_key", "password"],
        "s3cr3t",
    ),
    "credentials": {"anything": "s3cr3t"},
    "database": "postgres://me:s3cr3t@host/db",
    "data": [
        "https://host/a?X-Amz-Signature=s3cr3t&b=1",
        "https://host/b?sv=1&sig=s3cr3t",
        "Authorization: Bearer s3cr3t",
    ],
    "launch": "python eval.py --hub-token s3cr3t",
    **dict.fromkeys(["db_pass", "PGPASSWORD", "wandbkey", "slack_webhook_url", "connection_string"], "s3cr3t"),
    "openai_api_keys": ["s3cr3t", "s3cr3t"],
    "hf_tokens": ["s3cr3t"],
    "secrets": {"cloud": {"users": ["s3cr3t"]}},
    "options": '{"token":"s3cr3t"}',
    "argv": ("--hf-token", "s3cr3t"),
    "endpoint": "https://host/v1?key=s3cr3t",
    "shaped": "hf_" + "s3cr3t" * 6,
}
HARMLESS = {
    **dict.fromkeys(["pad_token", "eos_token", "tokenizer", "token_file", "sort_key", "author", "tokens"], "text"),
    **dict.fromkeys(["forward_pass", "key", "special_tokens", "input_keys"], "text"),
    "max_tokens": 5,
    "pad_token_id": 0,
    "hub_token": None,
    "repo": "ssh://git@host/a.git",
    "url": "https://host/a@b?c=d",
}


def test_secrets_in_a_config(file):
    tensorkeep.save(1, file, config=SECRETS | HARMLESS)
    assert b"s3cr3t" not in file.read_bytes()
    config = tensorkeep.Checkpoint(file).config
    assert {name: config[name] for name in HARMLESS} == HARMLESS and config.database == "postgres://<redacted>@host/db"


def test_no_config_blocks_a_save(file):
    looped = []
    looped.append(looped)
    tensorkeep.save(
        1,
        file,
        config={"lock": threading.Lock(), "act": torch.nn.ReLU, "mean": np.ones(2), "ids": [0] * 2000, "loop": looped},
    )
    config = tensorkeep.Checkpoint(file).config
    assert (config.act.name, config.mean, len(config.ids)) == ("torch.nn.modules.activation.ReLU", [1, 1], 2000)


@pytest.mark.parametrize("first", ["run.resume()", "run.save(1, state={'x': 1})"])
def test_no_background_thread_takes_the_lock_that_forked_workers_need(folder, first):
    code = f"""
        import sys, tempfile, threading, tensorkeep
        run, find, finders = tensorkeep.Run(sys.argv[1]), tempfile._get_default_tempdir, []
        tempfile.tempdir = None
        tempfile._get_default_tempdir = lambda: finders.append(threading.current_thread()) or find()
        {first}
        run.close()
        assert finders == [threading.main_thread()]
    """
    run_python(code, folder)
