import datetime
import signal
import threading

import pytest
import torch
from support import run_python, steps_of

import tensorkeep


def counting_run(folder, **arguments):
    run, state = tensorkeep.Run(folder, **arguments), {"count": 0}
    run.track(state=state)
    return run, state


def test_steps_resume_save_when_due_and_save_the_last(folder):
    for total, expected in ((7, [1, 2, 3, 4, 5, 6, 7]), (7, []), (10, [8, 9, 10])):
        run, state = counting_run(folder, save_every=3)
        assert [state.update(count=state["count"] + 1) or step for step in run.steps(total)] == expected
    assert steps_of(folder) == [3, 6, 7, 9, 10] and state["count"] == 10


def test_strides_that_pass_a_multiple_are_saved(folder):
    with counting_run(folder, save_every=100)[0] as run:
        for step in range(0, 400, 70):
            run.end_step(step)
    assert steps_of(folder) == [140, 210, 350]


@pytest.mark.parametrize("every", ["10min", "0.1h 240 seconds", datetime.timedelta(minutes=10)])
def test_saving_by_time(folder, clock, every):
    for _ in counting_run(folder, save_every=every)[0].steps(7):
        clock.sleep(250)
    assert steps_of(folder) == [3, 6, 7]


@pytest.mark.parametrize("every", [0, 1.5, True, "10", "soon", "5 weeks", "0s"])
def test_a_bad_interval_is_refused(folder, every):
    with pytest.raises(ValueError, match="save_every"):
        tensorkeep.Run(folder, save_every=every)


def test_stop(folder):
    run, _ = counting_run(folder)
    for step in run.steps():
        if step == 4:
            run.stop()
    assert run.stop_requested and steps_of(folder) == [4]


def test_half_a_step_is_never_saved(folder):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ZeroDivisionError), counting_run(folder, save_every=1)[0] as run:
        for step in run.steps(5):
            assert signal.getsignal(signal.SIGTERM) != before
            _ = 1 / (3 - step)
    assert steps_of(folder) == [1, 2] and signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_ends_the_step_then_reaches_the_earlier_handler(folder, number):
    seen = []
    original = signal.signal(number, earlier := lambda *_: seen.append(steps_of(folder)))
    run, state = counting_run(folder)
    try:
        with pytest.raises(tensorkeep.Preempted) as caught:
            for step in run.steps(9):
                if step == 3:
                    signal.raise_signal(number)
                state["count"] += 1
        assert signal.getsignal(number) is earlier
    finally:
        signal.signal(number, original)
    assert (caught.value.code, seen, tensorkeep.load(folder)) == (128 + number, [[3]], {"state": {"count": 3}})


@pytest.mark.parametrize(("presses", "saved"), [(1, [1]), (2, [])])
def test_ctrl_c(folder, presses, saved):
    run, _ = counting_run(folder)
    with pytest.raises(KeyboardInterrupt):
        for _ in run.steps(9):
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
    assert steps_of(folder) == saved


def test_off_the_main_thread(folder):
    thread = threading.Thread(target=lambda: list(counting_run(folder)[0].steps(2)))
    thread.start()
    thread.join()
    assert steps_of(folder) == [2]


def test_a_signal_that_no_step_honours_is_not_swallowed(folder):
    code = """
        import signal, sys, tensorkeep
        for step in tensorkeep.Run(sys.argv[1]).steps():
            signal.raise_signal(signal.SIGTERM)
            break
    """
    run_python(code, folder, status=-signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_workers_of_any_loader_outlive_a_signal_to_the_group(folder, number):
    code = """
        import multiprocessing, os, sys, tensorkeep
        from torch.utils.data import DataLoader
        data = tensorkeep.ResumableLoader(DataLoader(range(99), num_workers=1, persistent_workers=True))
        next(data)
        run = tensorkeep.Run(sys.argv[1])
        run.track(data=data)
        for step in run.steps(9):
            with multiprocessing.Pool(1) as pool:  # ends its child with SIGTERM, which must still work
                pool.map(abs, [1])
            plain = iter(DataLoader(range(99), num_workers=1))
            if step == 2:
                os.killpg(0, int(sys.argv[2]))
            for _ in range(10):  # More than were prefetched, so each worker runs after the signal.
                next(data), next(plain)
        print("exported")
    """
    output = run_python(code, folder, int(number), status=128 + number, start_new_session=True)
    assert "exported" not in output and "Traceback" not in output
    assert steps_of(folder) == [2]


def test_a_changed_config_is_announced(folder):
    list(counting_run(folder, config={"optim": {"lr": 0.1}, "same": torch.nn.ReLU, "old": 1})[0].steps(1))
    run, _ = counting_run(folder, config={"optim": {"lr": 0.2}, "same": torch.nn.ReLU})
    with pytest.warns(
        tensorkeep.ConfigChanged,
        match=r":\n  optim.lr: saved 0.1, now 0.2\n  old: saved 1, now nothing\nOptimizers and",
    ):
        run.resume()


def test_a_second_ctrl_c_raises_at_once_after_another_signal_too(folder):
    original = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(KeyboardInterrupt), counting_run(folder)[0] as run:
            for _ in run.steps(9):
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGINT):
                    signal.raise_signal(number)
    finally:
        signal.signal(signal.SIGTERM, original)
    assert steps_of(folder) == []


def test_a_save_in_the_middle_of_the_last_step_is_not_the_last_word(folder):
    run, state = counting_run(folder)
    for step in run.steps(2):
        run.save(step)
        state["count"] += 1
    assert tensorkeep.load(folder) == {"state": {"count": 2}}


def test_a_best_score_that_comes_too_late_for_its_step_is_announced(folder):
    with counting_run(folder, best="loss:min")[0] as run:
        run.end_step(1)
        run.log(1, loss=0.5)
        with pytest.warns(UserWarning, match="after step 1 had ended"):
            run.end_step(2)


def test_steps_has_a_length_for_progress_bars(folder):
    with tensorkeep.Run(folder) as run:
        run.track(progress={})
        assert (len(steps := run.steps(3)), list(steps), len(run.steps(5)), len(run.steps(1))) == (3, [1, 2, 3], 2, 0)
        with pytest.raises(TypeError, match="no length"):
            len(run.steps())


def test_a_resume_and_a_finished_run_each_print_one_line(folder):
    code = """
        import sys, tensorkeep
        run = tensorkeep.Run(sys.argv[1])
        run.track(state={})
        list(run.steps(int(sys.argv[2])))
    """
    assert run_python(code, folder, 2) == ""
    assert run_python(code, folder, 3) == f"Resumed {folder}@#1 at step 2.\n"
    assert run_python(code, folder, 3) == (
        f"Resumed {folder}@#2 at step 3. The run is finished: steps(3) has no step left to train.\n"
    )


def test_programs_started_in_a_step_get_the_signal_state_that_they_would_have_had(folder):
    code = """
        import os, signal, subprocess, sys, tensorkeep, threading
        from torch.utils.data import DataLoader

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job begins by ignoring it.
        threading.Thread().start()  # After posix_spawn, glibc ignores a signal of its own until the first thread.

        def state(_=None, **options):
            return subprocess.check_output(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"], **options)

        def states(wrap):
            loader = DataLoader([0], num_workers=1, collate_fn=state)
            return [state(), state(preexec_fn=os.setsid), *loader, *wrap(loader)]

        expected = states(lambda loader: loader)
        run = tensorkeep.Run(sys.argv[1])
        run.track(state={})
        for step in run.steps(1):
            assert states(tensorkeep.ResumableLoader) == expected
    """
    run_python(code, folder)


def test_a_child_that_is_stuck_in_native_code_can_still_be_ended(folder):
    code = """
        import ctypes, mmap, multiprocessing, signal, sys, time, tensorkeep
        mutex = mmap.mmap(-1, 64)

        def deadlock():
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(ctypes.byref(ctypes.c_char.from_buffer(mutex)))

        run = tensorkeep.Run(sys.argv[1])
        run.track(state={})
        for step in run.steps(1):
            child = multiprocessing.get_context("fork").Process(target=deadlock)
            child.start()
            while int.from_bytes(mutex[:4], sys.byteorder) != 2:  # glibc's mark of a mutex that is waited for
                time.sleep(0.01)
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
    """
    run_python(code, folder)


def test_workers_outlive_a_signal_that_comes_during_a_long_native_call(folder):
    code = """
        import ctypes, os, signal, sys, time, tensorkeep
        from torch.utils.data import DataLoader
        run = tensorkeep.Run(sys.argv[1])
        run.track(state={})
        for step in run.steps(3):
            batches = iter(DataLoader(range(99), num_workers=1))
            next(batches)
            ctypes.PyDLL(None).system(b"trap '' TERM; kill -TERM 0; sleep 1")  # It keeps the interpreter's lock.
            for _ in range(10):
                next(batches)
    """
    run_python(code, folder, status=128 + signal.SIGTERM, start_new_session=True)
    assert steps_of(folder) == [1]
