"""The variables that a trial's ranks get, and those that its files may show."""

from dataclasses import replace

from trial_driver import cpu_runner, run_trial, tiny_request


def test_a_variable_that_we_have_never_heard_of_lands_in_no_file(tmp_path, plant, monkeypatch):
    monkeypatch.setenv("DOOR", "open-sesame")
    monkeypatch.setenv("ALERTS", "https://chat.invalid/T0/sesame")
    monkeypatch.setenv("DATA", "/data/pile/part_01")
    plant("""
        print(dict(os.environ), "knocking with", os.environ["DOOR"], flush=True)
        fail("ValueError", f"{os.environ['DOOR']} did not open {os.environ['ALERTS']}", "build")
    """)
    failure = run_trial(tmp_path / "study").failure
    written = failure.model_dump_json() + "".join(path.read_text() for path in tmp_path.glob("study/*/*"))
    assert failure.message == "ValueError: *** did not open ***"
    assert "'DATA': '/data/pile/part_01'" in written and "knocking with ***" in written
    assert "sesame" not in written


def test_a_resumed_study_s_ranks_do_not_inherit_a_variable_that_is_new(tmp_path, plant, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    plant("finish(**{name: os.environ.get(name) for name in ('NCCL_P2P_DISABLE', 'NCCL_ALGO')})")
    trials = cpu_runner(tmp_path)
    trials.resources = replace(trials.resources, unset_variables=("NCCL_P2P_DISABLE",))
    reports = trials.run(tiny_request(), tmp_path / "trial", 0.1).reports
    assert reports[0].effective_config == {"NCCL_P2P_DISABLE": None, "NCCL_ALGO": "Ring"}
