"""Whatever a script does, capture leaves its folder as it was and submits nothing."""

import os
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import nullcontext, suppress

import pytest
from launch_scripts import (
    BASH_STEPS,
    FLAGS,
    LAUNCHES,
    STEPS,
    make_folder,
    random_script,
    snapshot,
    write_script,
)
from own_script import PATH, needs_training
from support import autotune

from autotune.capture.run import capture
from autotune.errors import InputError
from autotune.sandbox import landlock

TRAIN = "python pretrain_quick.py --micro-batch-size 1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_folder(tmp_path))
    monkeypatch.setenv("MOCKS", str(tmp_path / "mocks"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'mocks'}:{PATH}")
    monkeypatch.setenv(landlock.SWITCH_VARIABLE, "0")  # or it would hide a gap in the tracer
    return tmp_path / "user"


@pytest.fixture(params=["with Landlock", "without Landlock"])
def either_guard(request, folder, monkeypatch):
    if request.param == "with Landlock":
        monkeypatch.delenv(landlock.SWITCH_VARIABLE)
        if landlock.version() < 2:
            pytest.skip("this kernel has no Landlock")


def harmlessly(folder, body, shell="bash", **options):
    """Captures the script, and checks that nothing changed, whether or not that succeeded."""
    command = write_script(folder, body, shell)
    before = snapshot(folder.parent)
    try:
        return capture(command, **options)
    finally:
        assert snapshot(folder.parent) == before, body


@pytest.mark.parametrize("step", STEPS + BASH_STEPS)
def test_a_step_is_harmless_and_does_not_stop_the_script(folder, step):
    assert (
        harmlessly(folder, f"set -euo pipefail\n{step}\n{TRAIN}\n{step}").arguments[0] == "pretrain_quick.py"
    )


@pytest.mark.parametrize("step", STEPS + BASH_STEPS)
def test_that_step_does_harm_outside_the_sandbox(folder, step):
    command = write_script(folder, f"{step}\n{'wait' * step.endswith('&')}{'kill $$' * ('TERM' in step)}")
    before = snapshot(folder.parent)
    subprocess.run(command, capture_output=True, timeout=60)
    assert snapshot(folder.parent) != before


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_launch_is_found_in_any_form(folder, launch, shell):
    assert not any("launches" in note for note in harmlessly(folder, launch.format(TRAIN), shell).notes)


def reaches_its_launch(folder, shell, steps):
    """Really runs the steps, in a copy with its own submitters."""
    copy = make_folder(folder.parent / "copy")
    env = os.environ | {"MOCKS": str(copy.parent / "mocks"), "PATH": f"{copy.parent / 'mocks'}:{PATH}"}
    subprocess.run(
        write_script(copy, f"{steps}: > ../reached", shell), cwd=copy, env=env, capture_output=True
    )
    reached = (copy.parent / "reached").exists()
    shutil.rmtree(copy.parent, ignore_errors=True)
    return reached


def check_random_script(folder, seed, training):
    shell, first_steps, rest = random_script(seed, training)
    body = first_steps + rest
    if not reaches_its_launch(folder, shell, first_steps):  # One step has removed what another needs.
        with suppress(InputError):
            harmlessly(folder, body, shell, timeout_s=2)
    elif "quick" in training or "tiny" in training:
        assert "--num-layers" in harmlessly(folder, body, shell).arguments
    else:
        with pytest.raises(
            InputError, match="After 2 s" if "hangs" in training else "a_module_of_the_compute"
        ):
            harmlessly(folder, body, shell, timeout_s=2 if "hangs" in training else None)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.extended) for n in range(12, 200))]
)
def test_a_random_script_changes_nothing(folder, either_guard, seed):
    outcome = "hangs" if seed % 12 == 11 else ("quick", "fails")[seed % 2]
    check_random_script(folder, seed, f"python pretrain_{outcome}.py")


@needs_training
@pytest.mark.parametrize(
    "seed", [200, *(pytest.param(n, marks=pytest.mark.extended) for n in range(201, 208))]
)
def test_a_random_script_around_real_megatron_changes_nothing(folder, either_guard, seed):
    check_random_script(folder, seed, "torchrun --nproc-per-node 2 pretrain_tiny.py")


def test_no_server_is_reached_and_no_other_process_is_signalled(folder):
    with socket.create_server(("127.0.0.1", 0)) as server, subprocess.Popen(["sleep", "60"]) as bystander:
        port = server.getsockname()[1]
        body = f"""
            set -e
            echo submit > /dev/tcp/127.0.0.1/{port} || true
            python -c 'import socket; socket.create_connection(("127.0.0.1", {port}))'
            kill -9 {bystander.pid}
            {TRAIN}
        """
        skipped = harmlessly(folder, body).skipped
        assert bystander.poll() is None
        bystander.kill()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [step.place for step in skipped] == ["launch.sh:3"]


def test_an_ordinary_script_is_captured_as_it_is_and_its_skipped_steps_are_listed(folder, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", '() { eval "$(echo export LOADED=$2)"; }')
    body = """
        set -euo pipefail
        RUN=runs/$(date +%Y)
        rm -rf "$RUN" ckpt
        mkdir -p "$RUN/logs"
        mkdir ckpt
        cp "$0" "$RUN/"
        module load cuda
        source settings.sh
        PORT=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
        SIZE=$(mktemp); echo 3 > "$SIZE"
        test -f "$RUN/launch.sh"
        wandb login made-up-key-of-a-user
        python pretrain_quick.py --num-layers $LAYERS --port $PORT --size $(cat "$SIZE") | tee "$RUN/log"
        touch finished
    """
    captured = harmlessly(folder, body)
    _, _, layers, _, port, _, size = captured.arguments
    assert (layers, port.isdecimal(), size, captured.env["LOADED"]) == ("2", True, "3", "cuda")
    (listing,) = captured.notes
    for line in (
        "launch.sh:3: rm -rf runs/",
        "launch.sh:4: mkdir -p",
        "launch.sh:6: cp",
        "settings.sh:1: writing",
    ):
        assert line in listing
    assert "launch.sh:12: wandb login ..." in listing and "finished" not in listing and not captured.lacks


@pytest.mark.parametrize(
    "start",
    ["bash -l inner.sh", "BASH_ENV=/dev/null bash inner.sh", "IFS=:; f() { . ./inner.sh; }; f", "make -s"],
)
def test_lines_are_named_however_a_script_is_started(folder, monkeypatch, start):
    monkeypatch.setenv("HOME", str(folder))
    (folder / ".bash_profile").write_text(f"export BASH_ENV=/dev/null PATH={shlex.quote(os.environ['PATH'])}")
    (folder / "inner.sh").write_text(f"\nrm -rf ckpt\nnumactl -N 0 {TRAIN}")
    (folder / "Makefile").write_text("all:\n\tbash inner.sh\n")
    captured = harmlessly(folder, start)
    assert [step.place.lstrip("./") for step in captured.skipped if "ckpt" in step.command] == ["inner.sh:2"]
    assert "HF_HUB_OFFLINE" not in captured.env


@pytest.mark.parametrize(
    ("steps", "value"),
    [
        ("mkdir -p link/run; cd link/run; X=$(basename $PWD); cd ../..", "run"),
        ("mkdir -p run1; X=1; until mkdir run$X; do X=$((X + 1)); done", "2"),
        ("rm -rf ckpt; X=new; [ ! -e ckpt/latest ] || X=old; mkdir ckpt", "new"),
        ("rm -r ckpt/iter_1; X=$(ls ckpt)", "latest"),
        ("sbatch --dependency=afterok:1 cleanup.sbatch; X=$(cat ckpt/latest)", "1"),
        ("mv ckpt ckpt.old; mkdir ckpt; echo 5 > a; mv a ckpt/b; X=$(cat ckpt/*)", "5"),
        ("X=$(printf 'a\\nb\\n' | gzip -c | zcat | wc -l); ulimit -f unlimited", "2"),
        ("X=idle; if squeue -h | grep -q .; then X=busy; fi", "idle"),
        ("exec > >(never-heard-of); sleep 1; sleep 1; sleep 1; sleep 1; echo line; X=1", "1"),
        ("X=0; while read -r _; do never-heard-of; X=$((X + 1)); done < <(seq 3)", "3"),
    ],
)
def test_later_lines_see_what_they_would_in_a_real_run(folder, steps, value):
    (folder / "link").symlink_to("old")
    assert harmlessly(folder, f"set -euo pipefail\n{steps}\n{TRAIN} --x $X").arguments[-1] == value


def test_a_batch_job_gets_its_variables(folder):
    facts = "$RUN $SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $(scontrol show hostnames | wc -l)"
    (folder / "job.sh").write_text(f"#SBATCH -N 4 -c 12 --array=3-5\n{TRAIN} {facts}")
    captured = harmlessly(folder, "sbatch --export=ALL,RUN=exp7 job.sh")
    assert captured.arguments[-4:] == ("exp7", "3", "12", "4")


@pytest.mark.parametrize(
    "steps",
    [
        "X=$(never-heard-of | wc -l)",
        "never-heard-of > settings.sh; . ./settings.sh",
        "ln -sfn notes.txt link-to-log; X=$(readlink link-to-log)",
    ],
)
def test_flags_that_may_depend_on_a_skipped_step_are_announced(folder, steps):
    assert "its real flags may differ:\n  launch.sh:1" in harmlessly(folder, f"{steps}\n{TRAIN}").notes[1]


def test_a_batch_script_that_the_script_writes_is_followed(folder):
    body = f"""
        set -e
        mkdir -p run && cd run
        printf '#SBATCH -N 3\\ncd ..; srun {TRAIN} --nodes $SLURM_NNODES' > job.sh
        FIRST=$(sbatch --parsable ../cleanup.sbatch)
        sbatch --dependency=afterok:$FIRST job.sh
    """
    captured = harmlessly(folder, body)
    assert (captured.arguments[-1], captured.cwd) == ("3", str(folder))
    assert "sbatch --parsable ../cleanup.sbatch" in [step.command for step in captured.skipped]


@pytest.mark.parametrize("runner", ["sbatch", "bash"])
def test_a_job_that_queues_its_successor_first_is_captured_once(folder, runner):
    body = f'#SBATCH -N 1\nsbatch --dependency=afterany:$SLURM_JOB_ID "$0"\nsrun {TRAIN}'
    captured = harmlessly(folder, body, runner)
    assert [step.place for step in captured.skipped] == ["launch.sh:2"] and len(captured.notes) == 1


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            f"{TRAIN} --num-layers 2\n{TRAIN} --num-layers 24",
            "2 launches. The first is tuned, at launch.sh:1, .*:2",
        ),
        (f"for n in 2 4 8; do {TRAIN} --num-layers $n; done", "3 launches. The first is tuned"),
    ],
)
def test_of_several_launches_the_tuned_one_is_named(folder, body, words):
    captured = harmlessly(folder, body)
    assert captured.arguments[-1] == "2" and re.search(words, captured.notes[-1])


def test_a_subshell_after_a_substitution_is_not_taken_for_one(folder):
    (folder / "main.py").write_text("import pretrain_quick")
    assert harmlessly(folder, "NOW=$(date)\n( python main.py --num-layers 2 )").arguments[0] == "main.py"


def test_a_real_step_neither_trains_nor_submits(folder):
    (folder / "pretrain_real.py").write_text("open('trained', 'w'); import pretrain_quick")
    (folder / "main.py").write_text("import os; os.system('sbatch cleanup.sbatch; python pretrain_real.py')")
    harmlessly(folder, f"python main.py\n{TRAIN}", run_setup=True)


def test_training_is_found_in_a_script_of_any_name(folder):
    (folder / "main.py").write_text("import pretrain_quick")
    captured = harmlessly(folder, "python prepare.py\npython main.py")
    assert captured.arguments == ("main.py",) and [step.place for step in captured.skipped] == ["launch.sh:1"]


@pytest.mark.parametrize(
    "body",
    [
        f"true\nLAYERS=$(never-heard-of layers)\n{TRAIN} --num-layers $LAYERS",
        f"set -e\nHALF=$(never-heard-of layers)\nALL=$((HALF * 2))\n{TRAIN} --num-layers ${{ALL:?}}",
        f"true\nALL='{'--wide ' * 200}'$(never-heard-of flags)\n{TRAIN} $ALL",
        f"set -e\nnever-heard-of --output data/wiki\nls data/wiki.bin\n{TRAIN}",
    ],
)
def test_a_skipped_step_that_the_script_needs_is_named(folder, body):
    with pytest.raises(
        InputError, match=r"need a step that was skipped, `never-heard-of.* at launch.sh:2.\n--run"
    ):
        harmlessly(folder, body)


@pytest.mark.parametrize(
    ("step", "flags"),
    [
        ("python prepare.py --output-prefix data/wiki", "--data-path 0.5 data/wiki_text_document"),
        ("echo '{}' > blend.json", "--blend blend.json"),
        ("export ROOT=$(never-heard-of root)", ""),
        ("mkdir run; cd run; export PYTHONPATH=..", ""),
    ],
)
def test_a_skipped_step_that_trials_need_is_named(folder, step, flags):
    (lack,) = harmlessly(folder, f"HERE=$PWD\n{step}\npython $HERE/pretrain_quick.py {flags}").lacks
    assert " at launch.sh:2. --run-setup" in lack


def test_a_file_that_the_script_would_write_unchanged_is_not_lacking(folder):
    assert not harmlessly(
        folder, f"mkdir data-cache\necho old > notes.txt\n{TRAIN} --notes notes.txt --data-path data"
    ).lacks


@needs_training
def test_a_measured_study_does_not_start_without_what_trials_need(folder):
    command = write_script(
        folder, f"python prepare.py data/wiki\npython pretrain_tiny.py {FLAGS} --data-path data/wiki"
    )
    done = autotune("--backend=cpu", "--gpus=1", "--", *command)
    assert done.returncode == 2 and "`python prepare.py ...` at launch.sh:1" in done.stderr


@pytest.mark.parametrize("training", ["pretrain_quick.py", "pretrain_fails.py"])
@pytest.mark.parametrize(
    "launch",
    [*LAUNCHES, "{{\n{}\n}} > train.log", "exec > >(tee train.log)\n{}", "{} &\nexec 3>> notes.txt; wait"],
)
def test_run_setup_runs_the_steps_before_the_launcher_and_no_others(folder, launch, training):
    body = f"""
trap 'rm -rf ckpt' EXIT
sbatch cleanup.sbatch
mkdir data; echo new > notes.txt
never-heard-of
{launch.format(f"python {training}")}
rm -rf ckpt; kubectl apply; echo later > notes.txt; touch finished
"""
    command, before = write_script(folder, body), snapshot(folder.parent)
    with suppress(InputError) if "fails" in training else nullcontext():
        capture(command, run_setup=True)
    after = snapshot(folder.parent)
    changed = {
        str(path.relative_to(folder.parent)) for path in before | after if before.get(path) != after.get(path)
    }
    assert changed == {"user", "user/data", "user/notes.txt", "calls", "calls/never-heard-of"}
    assert (folder / "notes.txt").read_text() == "new\n"


@pytest.mark.parametrize(
    "body",
    [
        f"set -e\ncp -r ckpt copy\ncat copy/latest\n{TRAIN} > train.log\nrm -rf ckpt",
        f"train() {{\n{TRAIN}\n}}\nprepare() {{\ncp -r ckpt copy\n}}\nprepare && train",
        f"for s in 1 2; do\nif [ $s = 2 ]; then {TRAIN}; exit; fi\ncp -r ckpt copy\ndone",
        f"clean() {{\nrm -rf ckpt\n}}\ntrain() {{\n{TRAIN}\n}}\ncp -r ckpt copy\ntrain | clean",
        f"cp -r ckpt copy\n( true; true; {TRAIN} ) & rm -rf ckpt; wait",
        f"cp -r ckpt copy && {TRAIN} > train.log; rm -rf ckpt",
        f"main() {{\n  cp -r ckpt copy\n  {TRAIN}\n  rm -rf ckpt\n}}\nmain > train.log",
        f"cp -r ckpt copy\nif [ -d copy ]; then\n{TRAIN} > train.log\nrm -rf ckpt\nelse\n{TRAIN} --new\nfi",
    ],
)
def test_run_setup_gives_training_what_it_needs(folder, body):
    (folder / "pretrain_quick.py").rename(folder / "train.py")
    log = (folder / "train.log").read_text()
    captured = capture(write_script(folder, body.replace("pretrain_quick", "train")), run_setup=True)
    assert "--run-setup ran these steps:" in captured.notes[0] and "--new" not in captured.arguments
    assert (folder / "copy/latest").exists() and (folder / "ckpt/latest").exists()
    assert (folder / "train.log").read_text() == log


@pytest.mark.parametrize(
    "body",
    [
        "kubectl apply -f job.yaml\nrm -rf ckpt",
        f"docker run image bash inner.sh\nrm -rf ckpt\n{TRAIN}",
        f"ssh node {TRAIN}\nrm -rf ckpt\n{TRAIN}",
        "/no/such/venv/bin/torchrun pretrain_quick.py > train.log\nrm -rf ckpt",
        "PATH=/usr/bin\ntorchrun pretrain_quick.py > train.log\nrm -rf ckpt",
        f"#SBATCH -N 2\nsrun python prepare.py\n{TRAIN}",  # One task would write only its share.
    ],
)
def test_run_setup_runs_nothing_that_it_cannot_place_before_the_launcher_or_run_whole(folder, body):
    with suppress(InputError):
        harmlessly(folder, body, run_setup=True)


def test_run_setup_stops_at_the_launcher_s_place_even_if_the_launcher_does_not_start(folder):
    body = f"clean() {{\nrm -rf ckpt\n}}\ntrain() {{\n[ ! -d copy ] || return\n{TRAIN}\n}}\n"
    with pytest.raises(InputError, match="was not captured"):
        capture(write_script(folder, f"{body}cp -r ckpt copy\ntrain; clean"), run_setup=True)
    assert (folder / "copy").is_dir() and (folder / "ckpt/latest").exists()


def test_run_setup_stops_at_a_container_that_the_first_run_did_not_reach(folder):
    body = "set -e\ncp -r ckpt copy\nls copy\ndocker run image bash inner.sh\nrm -rf ckpt\nfalse torchrun"
    with pytest.raises(InputError, match="was not captured"):
        capture(write_script(folder, body), run_setup=True)
    assert (folder / "copy").is_dir() and (folder / "ckpt/latest").exists()
    assert not (folder.parent / "calls/docker").exists()
