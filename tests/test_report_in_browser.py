"""report.html, opened from disk in the system's Chromium, on a phone's screen and a laptop's."""

import os
import shutil
from itertools import combinations

import pytest

from tests.evaluations import Scene, evaluate_scenes
from utils.evaluation.report import gallery
from utils.evaluation.report.page import write_report

CLASSES = 40
BOX = (100, 100, 200, 200)
SCREENS = {"phone": {"width": 390, "height": 844}, "laptop": {"width": 1280, "height": 720}}
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CARDS = "#worst figure:not([hidden])"

on_both_screens = pytest.mark.parametrize("page", SCREENS, indirect=True)


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("MULTIYOLO_REQUIRE_SHARED") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("Playwright is not installed")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        missing("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def report(browser, tmp_path_factory):
    """Each class is missed in one image and fires in another. The galleries are small, and lack room for them all."""
    scenes = [Scene(f"missed/{label}.png", [(0, label, 0, *BOX)], []) for label in range(CLASSES)]
    scenes += [Scene(f"fired/{label}.png", [], [(*BOX, 0.9, label)]) for label in range(CLASSES)]
    # Six neighbours of class 2 are missed, class 10 is found, and class 3 fires on the other task's pawn.
    labels = [(0, 2, 0, 20 + 25 * step, 40, 80 + 25 * step, 90) for step in range(6)]
    labels += [(0, 10, 0, *BOX), (1, 0, 0, 300, 200, 380, 280)]
    scenes.append(Scene("crowded.png", labels, [(*BOX, 0.95, 10), (300, 200, 380, 280, 0.8, 3)], (0, 1)))
    folder = tmp_path_factory.mktemp("report")
    class_names = {"things": [f"thing {label}" for label in range(CLASSES)], "chess": ["pawn"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "WORST", gallery.WORST._replace(pictures=14))
        patch.setattr(gallery, "SUSPECTS", gallery.SUSPECTS._replace(pictures=4))
        write_report(evaluate_scenes(folder, class_names, scenes), "model.pt", "", folder / "report.html")
    return (folder / "report.html").as_uri()


@pytest.fixture(scope="module")
def window(browser, report):
    """A page, and the list of its errors and of its requests for anything but itself."""
    page = browser.new_page(viewport=SCREENS["phone"], has_touch=True)
    page.set_default_timeout(20_000)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda sent: sent.url.startswith((report, "data:")) or problems.append(sent.url))
    page.goto(report)
    yield page, problems
    page.close()


@pytest.fixture
def page(request, window):
    """The page without a filter, on the phone's screen unless the test runs `on_both_screens`."""
    page, problems = window
    page.set_viewport_size(SCREENS[getattr(request, "param", "phone")])
    page.keyboard.press("Escape")
    page.evaluate("document.querySelector('[name=clear]').click(); scrollTo(0, 0)")
    yield page
    assert not problems


def boxes(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(element => element.getBoundingClientRect().toJSON())")


def is_on_top(element):
    """Whether the screen shows this element at the middle of its upper edge."""
    return element.evaluate("""element => {
        const box = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + 2));
    }""")


def next_frame(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def totals(page):
    return page.locator(".gallery output").all_inner_texts()


@on_both_screens
def test_the_viewer_fills_the_screen_steps_and_gives_the_focus_back(page):
    page.select_option("[name=class]", "0/3")
    cards = page.locator(f"{CARDS} button")
    for key in ("Enter", "Space"):
        cards.first.press(key)
        assert page.locator("#viewer").bounding_box() == {"x": 0, "y": 0, **page.viewport_size}
        assert page.inner_text("#viewer .path") == "crowded.png"
        page.keyboard.press("Escape")
        assert page.locator("#viewer").is_hidden()
    cards.first.click()
    truth, prediction = boxes(page, "#viewer svg")
    assert truth["width"] == prediction["width"] > 1.02 * boxes(page, f"{CARDS} svg")[0]["width"]
    page.click("[name=next]")
    assert (page.inner_text("#viewer .path"), page.inner_text("#viewer output")) == ("fired/3.png", "2 / 2")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#viewer .path") == "crowded.png"
    page.click("[name=previous]")
    page.click("[name=close]")
    page.wait_for_function("() => document.activeElement.ariaLabel === 'Enlarge fired/3.png'")
    assert is_on_top(page.locator(":focus"))


def test_both_panels_zoom_and_move_together(page):
    page.locator(f"{CARDS} button").first.click()
    whole = boxes(page, "#viewer svg")[0]
    x, y = round(whole["x"] + whole["width"] / 2), round(whole["y"] + whole["height"] / 2)
    page.click("[name=zoom-in]")
    page.keyboard.press("+")
    before = boxes(page, "#viewer svg")
    assert before[0]["width"] == before[1]["width"] > 2 * whole["width"]
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 30, y - 20)
    page.mouse.up()
    for old, new in zip(before, boxes(page, "#viewer svg"), strict=True):
        assert (new["x"] - old["x"], new["y"] - old["y"]) == pytest.approx((-30, -20), abs=0.1)
    touch = page.context.new_cdp_session(page)
    for kind, gap in (("touchStart", 30), ("touchMove", 60)):
        fingers = [{"x": x - gap, "y": y, "id": 0}, {"x": x + gap, "y": y, "id": 1}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    next_frame(page)
    assert boxes(page, "#viewer svg")[1]["width"] == pytest.approx(2 * before[1]["width"], rel=0.01)


def test_a_likely_mistake_is_enlarged_like_any_other_picture(page):
    page.locator("#suspects figure button").first.press("Enter")
    assert page.inner_text("#viewer output") == "1 / 4"
    assert page.locator("#viewer .tags > *").all_inner_texts() == ["B · thing 0 0.90"]


@on_both_screens
def test_a_focused_card_is_not_under_the_filters(page):
    page.locator(f"{CARDS} button").nth(12).focus()
    for _ in range(5):
        page.keyboard.press("Shift+Tab")
        assert is_on_top(page.locator(":focus"))


def test_totals_follow_the_filter_and_the_address_keeps_it(page):
    assert totals(page) == [
        "87 errors in 80 images. 14 pictures shown.",
        "40 likely mistakes in 40 images. 4 pictures shown.",
    ]
    page.click("tbody a:text-is('thing 2')")
    page.wait_for_function("() => document.querySelector('[name=class]').value")
    assert totals(page) == ["8 errors in 3 images. 2 pictures shown.", "1 likely mistake in 1 image. 1 picture shown."]
    page.select_option("[name=cause]", label="missed (7)")
    page.click("nav a[href='#suspects']")
    page.reload()
    assert totals(page) == ["7 errors in 2 images. 1 picture shown.", "No likely mistakes pass this filter."]
    assert page.locator(f"{CARDS} .path").all_inner_texts() == ["crowded.png"]


def test_a_filter_without_a_picture_says_why(page):
    page.select_option("[name=class]", "0/39")
    page.select_option("[name=cause]", "4")
    assert totals(page)[0] == "1 error in 1 image. The page had no room for a picture of it: missed/39.png"
    page.select_option("[name=cause]", "2")
    assert totals(page)[0] == "No errors pass this filter."


def test_the_chosen_error_stands_out_on_the_other_tasks_label_too(page):
    page.select_option("[name=cause]", "5")
    page.locator(f"{CARDS} button").click()
    widths = page.eval_on_selector_all(
        "#viewer rect", "all => all.map(rect => [rect.textContent, parseFloat(getComputedStyle(rect).strokeWidth)])"
    )
    assert {name for name, width in widths if width > 2} == {"pawn (chess)", "thing 3 0.80"}
    assert len(widths) == 10 and sum(width == 1 for _, width in widths) == 8
    assert {"T · pawn (chess)", "T · thing 3 0.80"} <= set(page.locator("#viewer .tags > *").all_inner_texts())
    page.keyboard.press("+")
    assert is_on_top(page.locator("#viewer rect.chosen").first)


def test_another_tasks_classes_are_taken_out_of_the_menu_since_safari_shows_hidden_options(page):
    page.select_option("[name=class]", "0/5")
    page.select_option("[name=task]", "1")
    assert page.locator("[name=class] option").all_text_contents() == ["all (1)", "pawn, chess (1)"]
    assert page.input_value("[name=class]") == ""
    page.select_option("[name=task]", "")
    assert page.locator("[name=class] option").count() == CLASSES + 2


@on_both_screens
def test_no_name_is_printed_over_another_and_a_letter_tells_each_cause(page):
    page.locator(f"{CARDS} button").first.click()
    page.wait_for_selector("figure .tags > *")
    for picture in ("#viewer", "#worst figure:first-child"):
        tags = boxes(page, f"{picture} .tags > *")
        assert len(tags) >= 5
        for first, second in combinations(tags, 2):
            width = min(first["right"], second["right"]) - max(first["left"], second["left"])
            height = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
            assert min(width, height) < 0.1
    assert page.eval_on_selector_all(".tags > *", "all => all.every(tag => tag.scrollWidth <= tag.clientWidth + 1)")
    letters = page.eval_on_selector_all("#legend .key", "all => all.map(k => getComputedStyle(k, ':before').content)")
    assert len(set(letters[:6])) == 6
    assert "A detection where nothing is labelled." in page.locator(".causes").first.inner_text()


@on_both_screens
def test_a_table_sorts_and_its_header_stays_in_view(page):
    table = page.locator("table").first
    for column, first_rows in (
        ("labels", ["all", "thing 2", "thing 10"]),
        ("threshold", ["all", "thing 10"]),
        ("threshold", ["all", "thing 10"]),  # A class without one is last in both orders.
        ("class", ["all", "thing 0", "thing 1", "thing 2"]),
        ("class", ["all", "thing 39", "thing 38"]),
    ):
        table.locator(f"button:text-is('{column}')").click()
        assert table.locator("tbody th").all_text_contents()[: len(first_rows)] == first_rows
    table.locator("tbody tr").nth(20).locator("td").last.evaluate("cell => cell.scrollIntoView()")
    next_frame(page)
    assert table.locator("thead").bounding_box()["y"] == pytest.approx(0, abs=1)
    assert is_on_top(table.locator("thead th").first) and is_on_top(table.locator("thead th").last)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
