"""A build's summary keeps users' text as text."""

from xml.etree import ElementTree

from jax2tflite.reports import summary
from jax2tflite.schemas.build import VariantResult
from jax2tflite.schemas.problem import InvalidSamples


def test_a_name_in_a_failure_is_no_markup():
    problem = InvalidSamples(
        "It lacks <img src=x>|[a](https://b) *@team*\x1b, but has `a_<b>` and input_ids."
    ).problem()
    results = [VariantResult(name="m/cpu", file="m.tflite", problem=problem)]
    said = r"- It lacks \<img src=x\>\|\[a\](https\://b) \*@&#8203;team\*\x1b, but has `a_<b>` and input_ids."
    assert said in summary.markdown(results).splitlines()
    [failure] = ElementTree.fromstring(summary.junit_xml(results)).iter("failure")
    assert failure.text == problem.detail.replace("\x1b", "\ufffd")
