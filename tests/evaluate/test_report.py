import json
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_static
from PIL import Image

import calibrant
from tests.support import build, cnn, feeds, fragile, token_feeds, transformer, write_case

HOSTILE = "<img src=x onerror=document.title='run'>\x1b[31m</script>[a]"


class Reader:
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def open_page(browser):
    problems = []

    def opened(path, width=1200):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request", lambda request: request.url.startswith((path.as_uri(), "data:")) or problems.append(request.url)
        )
        page.goto(path.as_uri())
        return page

    yield opened
    assert problems == []


@pytest.mark.parametrize("width", [1200, 375])
def test_the_page_opens_with_the_verdict_and_fits(open_page, tmp_path, width):
    result = calibrant.quantize(cnn(), feeds(8, 3, 12, 12))
    result.report(tmp_path / "r.html")
    page = open_page(tmp_path / "r.html", width)
    assert page.inner_text("h1").startswith("Close to float")
    assert f"{result.comparison.sqnr_db:.1f} dB" in page.inner_text(".cards")
    assert "held-out" in page.inner_text("header")
    assert page.locator("#tensors .histogram").count() == len(result.plan.activations)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_table_sorts_and_searches(open_page, tmp_path):
    calibrant.quantize(cnn(), feeds(8, 3, 12, 12)).report(tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    page.click("#tensors th >> text=SQNR")
    figures = [float(text) for text in page.locator("#tensors td:nth-child(3)").all_inner_texts()]
    assert figures == sorted(figures, reverse=True) != sorted(figures)
    page.fill("#tensors input", "R2")
    assert page.locator("#tensors td.name:visible").all_inner_texts() == ["r2"]


def test_own_error_is_apart_from_accumulated_error():
    steps = {
        step.node: step
        for step in calibrant.quantize(fragile(), feeds(64, 32), method="minmax").comparison.analyse().steps
    }
    assert steps["m_node"].own.sqnr_db < 10 < 30 < steps["n_node"].own.sqnr_db
    assert steps["n_node"].accumulated.sqnr_db < 10 < 30 < steps["a_node"].accumulated.sqnr_db


def test_rescaled_tensors_are_compared_in_their_own_scale():
    result = calibrant.quantize(cnn(), feeds(8, 3, 12, 12))
    assert result.plan.rescalings
    assert min(step.accumulated.sqnr_db for step in result.comparison.analyse().steps) > 22


def test_the_clipped_share_matches_numpy():
    data = feeds(64, 32, count=2)
    result = calibrant.quantize(fragile(), data, eval_data=data, method=calibrant.Percentile(95))
    tensor = next(tensor for tensor in result.comparison.analyse().tensors if tensor.name == "x")
    codes = np.rint(np.array([feed["x"] for feed in data]) / tensor.grid.scale) + tensor.grid.zero_point
    assert tensor.clipped == np.sum((codes < 0) | (codes > 255)) > 300


def test_remedies_can_be_pasted_and_names_stay_text(open_page, cli, tmp_path):
    model = fragile()
    model.graph.node[2].name = HOSTILE
    case = write_case(tmp_path, model, feeds(64, 32))
    command = ["quantize", case.model, "--data", case.data, "-o", case.out, "--method", "minmax"]
    cli(*command, "--report", tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    assert (page.inner_text("h1"), page.locator("img").count()) == ("Accuracy collapsed", 0)
    assert page.locator(".worst .name").first.inner_text() == HOSTILE.replace("\x1b", "\\x1b")
    pasted = page.locator(".worst code").all_inner_texts()
    assert pasted[2] == "--exclude a_node"  # whose small error the worst layer blows up, and no layer besides
    flag, rule, other_flag, _ = pasted
    (tmp_path / "r.json").write_text(json.dumps({"rules": [json.loads(rule)]}))
    assert "onerror" in cli(*command, "--recipe", tmp_path / "r.json").out
    excluded = cli(*command, *shlex.split(flag), *shlex.split(other_flag))
    assert excluded.status == 0
    assert "onerror" in excluded.out
    assert "\x1b" not in excluded.out + cli("inspect", case.model).out


def test_it_explains_another_tools_collapse(open_page, cli, tmp_path):
    case = write_case(tmp_path, transformer(), token_feeds())
    quantize_static(case.model, case.out, Reader(token_feeds()), activation_type=QuantType.QUInt8)
    assert cli("compare", case.model, case.out, "--data", case.data, "--report", tmp_path / "r.html").status == 0
    page = open_page(tmp_path / "r.html")
    assert "Masks were quantized" in page.inner_text("#masks")
    assert "reads mask values" in page.locator(".worst").first.inner_text()


def test_without_verification_the_page_says_so(open_page, tmp_path):
    calibrant.quantize(cnn(), activations="none", verify=False).report(tmp_path / "r.html")
    assert open_page(tmp_path / "r.html").inner_text("h1") == "Accuracy was not measured"


def test_the_notebook_view_escapes_names():
    model = onnx.compose.add_prefix(cnn(), "<b>", rename_inputs=False)
    view = calibrant.quantize(model, feeds(8, 3, 12, 12))._repr_html_()
    assert ("&lt;b&gt;logits" in view, "<b>" in view) == (True, False)


def detector(threshold):
    """Finds one object in the upper left quarter of an image that is brighter than the threshold."""
    return build(
        """(float[1, 3, 32, 32] x) => (float[1, 1, 4] boxes, float[1, 1, 1] scores) {
            mean = ReduceMean <axes = [1, 2, 3], keepdims = 0> (x)
            lead = Sub(mean, threshold)
            logit = Mul(lead, gain)
            scores = Sigmoid(logit)
            boxes = Identity(box)
        }""",
        threshold=np.float32([[[threshold]]]),
        gain=np.float32(100),
        box=np.float32([[[0, 0, 16, 16]]]),
    )


@pytest.mark.parametrize("width", [1200, 375])
def test_lost_boxes_are_drawn_on_the_photo_unless_samples_are_left_out(open_page, tmp_path, width):
    (tmp_path / "photos").mkdir()
    for name, grey in [("<b>secret", 128), ("bright", 250)]:
        Image.new("RGB", (32, 32), (grey,) * 3).save(tmp_path / "photos" / f"{name}.png")
    photos = calibrant.Data(tmp_path / "photos", mean=[0], std=[1])
    comparison = calibrant.compare(detector(0.3), detector(0.7), photos)
    comparison.report(tmp_path / "r.html")
    page = open_page(tmp_path / "r.html", width)
    assert "holds some of your data" in page.inner_text("#samples")
    assert "<b>secret.png" in page.inner_text("#samples figure")
    assert page.locator(".quantized .frame").count() == 0
    photo = page.locator(".float img").bounding_box()
    quarter = photo | {"width": photo["width"] / 2, "height": photo["height"] / 2}
    assert page.locator(".float .frame").bounding_box() == pytest.approx(quarter, abs=1)
    assert page.evaluate("document.images[0].naturalWidth") == 32
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    comparison.report(tmp_path / "bare.html", samples=False)
    assert not re.search("secret|data:image", (tmp_path / "bare.html").read_text())


def test_texts_whose_label_changed_are_shown(open_page, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "good": 1, "fine": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    text = """(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 2] logits) {
        rows = Gather(table, input_ids) logits = ReduceMax <axes = [1], keepdims = 0> (rows)
    }"""
    before, after = (build(text, table=np.float32([[0, 0], [0, 3], fine])) for fine in ([0, 1], [1, 0]))
    onnx.save(before, tmp_path / "float.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "negative", "1": "positive"}}))
    texts = calibrant.Data(["good", "fine <i>"], tokenizer=tokenizer)
    calibrant.compare(tmp_path / "float.onnx", after, texts).report(tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    assert page.locator("blockquote").all_inner_texts() == ["fine <i>"]
    assert page.inner_text("figure strong") == "positive (73%) \u2192 negative (73%)"
