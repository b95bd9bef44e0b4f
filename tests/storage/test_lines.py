"""Slow lines, strict policies, private certificates and forks, against a real S3 server."""

import ssl
import subprocess

import pytest
import torch
from support import MIB, assert_same, noise, run_python, steps_of

import tensorkeep


def test_only_a_lack_of_progress_times_out(url, proxy):
    proxy.bytes_per_second, state = 8 * MIB, {"weight": noise(36, 0)}
    with tensorkeep.Run(url, timeout="3s") as run:
        run.track(state=state)
        run.save(1, block=True)
        state["weight"].zero_()
        run.resume()
    assert_same(state["weight"], noise(36, 0))


def test_a_download_that_breaks_after_outlasting_the_timeout_is_tried_again(url, proxy):
    state = {"weight": noise(2, 0)}

    def slow_and_cut_once(method, path):
        is_before_the_weights = proxy.downloaded < MIB
        proxy.bytes_per_second = MIB // 2 if is_before_the_weights else None
        return "cut long reply" if is_before_the_weights else None

    with tensorkeep.Run(url, timeout="3s") as run:
        run.track(state=state)
        run.save(1, block=True)
        state["weight"].zero_()
        proxy.fault = slow_and_cut_once
        run.resume()
    assert proxy.downloaded > 4 * MIB
    assert_same(state["weight"], noise(2, 0))


def test_a_policy_that_denies_deletes_stops_no_training(url, proxy, caplog):
    proxy.fault = lambda method, path: "denied" if method == "DELETE" else None
    with tensorkeep.Run(url, keep_last=1, timeout="20s") as run:
        for step in (1, 2, 3):
            run.save(step, state={"n": step})
    assert steps_of(url) == [3]
    assert caplog.text.count("cannot be deleted: access is denied") == 1


@pytest.mark.parametrize("mebibytes", [6, 40])
def test_a_tensor_that_changes_during_an_upload_is_saved_as_it_was_or_not_at_all(url, proxy, mebibytes):
    weight = torch.zeros(mebibytes * MIB // 4)

    def change(method, path):
        if method in ("PUT", "POST"):
            weight[0] = 1

    proxy.fault = change
    tensorkeep.save({"weight": weight}, f"{url}/state.safetensors")
    assert weight[0] == 1
    assert not tensorkeep.load(f"{url}/state.safetensors")["weight"].any()


def test_a_forked_process_is_told_to_spawn(url):
    code = """
        import os, sys, tensorkeep
        tensorkeep.Run(sys.argv[1]).checkpoints()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        tensorkeep.Run(sys.argv[1]).checkpoints()
    """
    assert 'get_context("spawn")' in run_python(code, url, status=1)


def test_an_empty_object_that_marks_a_folder_is_not_taken_for_a_file(url, proxy):
    with tensorkeep.Run(f"{url}/run") as run:
        run.save(1, state={"n": 1})
    proxy.fault = lambda method, path: "empty" if method == "HEAD" and path.endswith("/run") else None
    assert tensorkeep.load(f"{url}/run") == {"n": 1}


def test_a_private_certificate_authority(url, proxy, tmp_path, monkeypatch):
    def certificate(name, *options):
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", *files, *options]
        subprocess.run(command, check=True, capture_output=True)

    certificate("ca")
    signed = ["-CA", tmp_path / "ca.pem", "-CAkey", tmp_path / "ca.key"]
    certificate("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with tensorkeep.Run(url, timeout="10s") as run:
        run.save(1, state={"n": 1})
    assert tensorkeep.load(url) == {"n": 1}
