import runpy

from support import ROOT, start_python, steps_of

EXAMPLE = ROOT / "examples/with_samplers.py"


class Sampler:
    def __init__(self, url):
        self.process = start_python(EXAMPLE, "sample", url, stderr=2)
        self.lines = []

    def wait_for(self, step):
        while not (self.lines and int(self.lines[-1].split()[0]) >= step):
            self.lines.append(self.process.stdout.readline().strip())
            assert self.lines[-1], "the sampler has ended"

    def end(self):
        self.process.kill()
        self.lines += self.process.communicate()[0].splitlines()


def test_samplers_hold_the_trainers_weights_at_every_step_that_they_take(url, capsys):
    example, samplers = runpy.run_path(str(EXAMPLE)), {"killed": Sampler(url)}

    def after_step(step, policy):
        example["report"](step, policy)
        if step in (3, 6, 9):
            samplers["killed"].wait_for(step - 1)
        if step == 12:
            samplers["killed"].end()
            samplers.update(restarted=Sampler(url), late=Sampler(url))
        if step in (25, 30, 35, 45):
            samplers["late"].wait_for(step - 1)
            samplers["restarted"].wait_for(step - 1)

    try:
        example["train"](url, after_step=after_step)
        samplers["late"].wait_for(60)
        samplers["restarted"].wait_for(60)
    finally:
        for sampler in samplers.values():
            if sampler.process.returncode is None:
                sampler.end()
    published = set(capsys.readouterr().out.splitlines())
    assert len({line.split()[1] for line in published}) == 60
    for sampler in samplers.values():
        assert len(sampler.lines) >= 3
        assert set(sampler.lines) <= published
    assert steps_of(url) == [33, 58, 59, 60]
