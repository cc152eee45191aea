from tools.faults import campaign, mutation
from tools.faults.programs import Program


def test_mutants_are_applied_caught_and_reverted(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX2TFLITE_OLD_RUNTIME", raising=False)
    [target] = [each for each in mutation.targets() if each.name == "lowering.elementwise.clamp"]
    original = target.function.__code__
    outcomes = list(campaign.run([target], [Program("lax.clamp(-1.0, x, 2.0)", "[3,8]")], tmp_path, seed=0, each=2))
    assert [each.kind for each in outcomes if each.program] == ["caught", "caught"]
    assert target.is_rule and target.function.__code__ is original
