"""The console in Chromium, the reports, and the metrics."""

import re
import shutil
from collections import defaultdict
from random import Random
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from aida_cli.commands.demo import load_lines
from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_client import PredictRequest, RecordDiagnosisRequest
from aida_gateway.monitoring.report import build_monitoring_report
from aida_history.database.connections import connect, fetch_scalar
from aida_history.feeds.freshness import Feed, Progress, register_feed, report_progress
from support import ROOT, build_event_line, run_home_servers, wait_until

MARKUP = '</textarea>"><img id=injected src=injected><script>document.title="run"</script>&amp;'
TITLE = f"Sore eye {MARKUP}"
RED_EYE = "Red eye, sticky eyelids and a gritty feeling in the eye"
EYE = "H10.97"  # Not in WHO's list, so its title is the site's own.
FORGED = "X\nNo alarm.\r\x9b2J\u202e"
VISITS = 90


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """lexical:1 is live and its copy is the shadow. Doctors never agree with the last third."""
    directory, random, lines = tmp_path_factory.mktemp("console"), Random(0), []
    for number, condition in enumerate(random.choices(CONDITIONS[-8:], k=900)):
        head = {"patient": f"p{number}", "encounter_id": "e"}
        code = EYE if condition.code == "H10.9" else condition.code
        lines.append(
            build_event_line("visit", 10, complaints=generate_complaints(condition, random), **head)
        )
        lines.append(build_event_line("diagnosis", 9.9, code=code, title=TITLE, **head))
    (directory / "synonyms").write_text(f"{EYE}, H16.2")
    with run_home_servers() as home, home.open_client() as client:
        with connect(home.get_database_url()) as connection:
            load_lines(connection, lines)
        home("train", "lexical", "--synonyms", directory / "synonyms")
        shutil.copytree(
            home.get_release_directory("lexical:1"), home.get_release_directory("lexical:2")
        )
        home("release", "shadow", "lexical:2")
        for number in range(VISITS):
            answer = client.predict(PredictRequest(complaints=RED_EYE if number % 9 else "?"))
            code = EYE if number < 60 else MARKUP if number % 2 else FORGED
            diagnosis = {"code": code, "system": "icd-10"}
            client.record_diagnosis(
                RecordDiagnosisRequest(prediction_id=answer.prediction_id, diagnosis=diagnosis)
            )
        with connect(home.get_database_url()) as home.database:
            shadowed = "SELECT count(*) FROM shadow_prediction"
            wait_until(lambda: fetch_scalar(home.database, shadowed) == VISITS)
            home.console = home("status")["console"]
            yield home


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "install Chromium: `scripts/setup --tests`"
    offline_flags = [
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline_flags)


@pytest.fixture
def page(browser, home):
    """A page that must request only the console's files and run no script."""
    password = {"username": "anyone", "password": home.read_token()}
    with browser.new_context(base_url=home.console, http_credentials=password) as context:
        page, requested_urls, console_messages = context.new_page(), [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        yield page
        assert page.locator("#injected, script").count() == 0
    allowed_urls = {home.console + path for path in ("", "try", "console.css")}
    assert {url for url in requested_urls if urlsplit(url).scheme != "file"} <= allowed_urls
    assert not [text for text in console_messages if "Content Security Policy" in text]


def submit_trial(page, **fields):
    page.goto("try")
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(value)
    page.get_by_label("Explain").check()
    with page.expect_navigation() as navigation:
        page.get_by_role("button").click()
    return navigation.value.status


def fetch_metrics(page, home):
    reply = page.request.get("metrics", headers={"Authorization": f"Bearer {home.read_token()}"})
    return [
        sample
        for family in text_string_to_metric_families(reply.text())
        for sample in family.samples
    ]


def test_the_overview_shows_signals_alarms_the_shadow_latency_and_releases(page):
    page.goto("./")
    expect(page.locator("#abstention .figure")).to_have_text("11.1% 6.1% to 19.3%")
    expect(page.locator("#agreement .figure")).to_contain_text("66.2%")
    earlier, later = (
        circle.bounding_box()["y"] for circle in page.locator("#agreement circle").all()
    )
    assert later > earlier
    expect(page.get_by_role("alert")).to_contain_text("Alarm for lexical:1: agreement")
    expect(page.locator(".comparison h2")).to_have_text(
        "Shadow lexical:2 against lexical:1 too early"
    )
    stages = page.locator("#latency tbody th")
    expect(stages).to_have_text(["History", "Inference", "Log", "Total"])
    releases = page.locator("#releases tbody th")
    expect(releases).to_have_text(["lexical:2 shadow synthetic", "lexical:1 live synthetic"])
    expect(page.get_by_text("lexical:1 was trained on synthetic patients")).to_be_visible()
    expect(page.locator("#releases")).to_have_css("border-radius", "8px")
    page.locator("summary", has_text="The doctor's code").click()
    expect(page.get_by_role("rowheader", name=MARKUP)).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_tried_case_is_answered_as_text_and_logged_but_not_counted(page, home):
    def count_predictions():
        answers = [
            sample.value
            for sample in fetch_metrics(page, home)
            if sample.name == "aida_predictions_total"
        ]
        return build_monitoring_report(home.database)["visits"], sum(answers)

    before, text = count_predictions(), f"<i>{RED_EYE}</i>, red eye, itchy eyes and sticky eyelids"
    assert submit_trial(page, complaints=text, patient="p1", doctor_diagnosis="h16.2") == 200
    expect(page.locator("#answer .figure")).to_have_text(f"{EYE} {TITLE}")
    expect(page.locator("#answer q")).to_have_text(text)
    expect(page.locator("#answer")).to_contain_text("It agrees with the doctor.")
    expect(page.locator("#answer")).to_contain_text("trained on synthetic patients")
    assert submit_trial(page, complaints=MARKUP) == 200
    expect(page.get_by_label("Complaints")).to_have_value(MARKUP)
    expect(page.locator("#answer h2")).to_have_text("No answer")
    assert count_predictions() == before
    assert fetch_scalar(home.database, "SELECT count(subject_id) FROM prediction WHERE trial") == 1


def test_a_bad_case_gets_its_error_and_keeps_what_was_typed(page):
    assert submit_trial(page, complaints=RED_EYE, patient=MARKUP) == 404
    expect(page.get_by_role("alert")).to_contain_text("patient: no record has this identifier")
    expect(page.get_by_label("Patient")).to_have_value(MARKUP)
    for fields, cause in [
        ({"age": "9" * 30}, "age: must be whole years"),
        ({"sex": "x"}, "sex: must be"),
        ({"complaints": ""}, "complaints: must not be empty"),
    ]:
        reply = page.request.post("try", form={"complaints": RED_EYE} | fields)
        assert (reply.status, cause in reply.text()) == (400, True)


def test_the_pages_open_before_any_release_or_visit(browser, site):
    password = {"username": "", "password": site.read_token()}
    with browser.new_context(base_url=site("status")["console"], http_credentials=password) as user:
        assert "No visits yet" in user.request.get("./").text()
        reply = user.request.post("try", form={"complaints": RED_EYE})
        assert (reply.status, "no release is live" in reply.text()) == (412, True)


def test_no_page_opens_without_the_token(browser, home):
    with browser.new_context(base_url=home.console) as anonymous:
        for path in ("./", "try"):
            reply = anonymous.request.get(path)
            assert (reply.status, reply.headers["www-authenticate"][:5]) == (401, "Basic")


def test_markup_in_a_title_is_text_in_the_model_card(page, home, tmp_path):
    (tmp_path / "cases.csv").write_text(f'complaints,code\n"{RED_EYE}",{EYE}\nearache,H66.9\n')
    card = tmp_path / "card.html"
    home("evaluate", "lexical:1", "--cases", tmp_path / "cases.csv", "--report", card)
    page.goto(card.as_uri())
    expect(page.get_by_role("cell", name=TITLE).first).to_be_visible()


def test_a_code_cannot_inject_terminal_escapes_or_lines(home):
    text = home.run("monitor", "--by", "doctor-code").stdout
    assert MARKUP in text and "X No alarm." in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\nALARM lexical:1: agreement" in text and "\nNo alarm" not in text
    assert "Shadow lexical:2 against lexical:1: too early." in text
    assert "Trained on synthetic patients: lexical:1." in text


def test_the_alerts_and_the_dashboard_name_only_what_the_gateway_exports(page, home):
    register_feed(home.database, Feed("lab", stale_after="1 day"), ["0"])
    report_progress(home.database, "lab", {"0": Progress(0, None)}, received=False)
    samples, labels = fetch_metrics(page, home), defaultdict(set)
    for sample in samples:
        labels[sample.name] |= set(sample.labels)
    assert [
        sample.labels for sample in samples if sample.name == "aida_alarm" and sample.value
    ] == [{"release": "lexical:1", "signal": "agreement"}]
    assert not any("injected" in str(sample.labels) for sample in samples)
    for name in ("alerts.yml", "dashboard.json"):
        text = (ROOT / "deploy" / "monitoring" / name).read_text()
        uses = re.findall(r"(?:by \(([^)]*)\) \((?:\w+\()?)?(aida_\w+)(?:{([^}]*)})?", text)
        assert len(uses) > 10
        for grouping, metric, selector in uses:
            assert metric in labels
            named = re.findall(r"\w+", grouping) + re.findall(r"(\w+)[=!]", selector)
            assert set(named) <= labels[metric], metric


def test_a_doctors_code_in_the_request_is_compared_with_the_answer(home):
    def get_agreement(code, system="", complaints=RED_EYE):
        doctor = {"code": code, "system": system}
        answer = client.predict(PredictRequest(complaints=complaints, doctor_diagnosis=doctor))
        return answer.agrees_with_doctor if answer.HasField("agrees_with_doctor") else None

    with home.open_client() as client:
        assert [
            get_agreement(EYE),
            get_agreement("h162"),
            get_agreement("H16.21"),
            get_agreement("H16.1"),
        ] == [1, 1, 1, 0]
        assert [
            get_agreement(""),
            get_agreement("9826008", "snomed"),
            get_agreement(EYE, complaints="?"),
        ] == [None] * 3
