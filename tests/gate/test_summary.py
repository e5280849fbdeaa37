"""The step summary, as GitHub's own Markdown renderer shows it."""

import random
from html.parser import HTMLParser

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options

from picklegate.escape import markdown_block, markdown_cell, markdown_code, markdown_prose
from tests.gate.acting import act
from tests.support import BAD, GOOD, bare, call, commit, naming, pickled, posix_only, ref, sample

POLICY = ".picklegate.yaml"
OUR_TAGS = {"h2", "h3", "p", "ul", "li", "code", "pre", "br"}
OUR_TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}


class Page(HTMLParser):
    """The text of each element of a rendered page, by tag."""

    def __init__(self, markdown):
        super().__init__()
        self.texts, self._open = {}, []
        # "Unsafe" lets raw HTML through, as GitHub does before it filters some tags out.
        options = Options.CMARK_OPT_UNSAFE | Options.CMARK_OPT_FOOTNOTES
        self.feed(cmarkgfm.github_flavored_markdown_to_html(markdown, options))

    def handle_starttag(self, tag, attributes):
        self.texts.setdefault(tag, []).append("")
        if tag == "br":
            self.handle_data("\n")
        else:
            self._open.append(tag)

    def handle_endtag(self, tag):
        if tag != "br":
            self._open.remove(tag)

    def handle_data(self, data):
        for tag in self._open:
            self.texts[tag][-1] += data

    def __getitem__(self, tag):
        return self.texts.get(tag, [])


def summary_of(files, before=None, **inputs):
    base = commit(before)
    commit(files)
    return Page(act(base, **inputs).summary)


def test_it_leads_with_the_verdict_and_says_whether_each_new_name_is_called(repo):
    page = summary_of(
        {
            POLICY: "allow: [a.Net, a.build, a.Unused, 'b.*']\npresets: [sklearn]",
            "m.pkl": pickled(b"(", bare("a.Net"), call("a.build"), bare("b.Net"), b"t"),
            "n.pkl": pickled(call("b.make")),
        }
    )
    assert page["h2"] == ["picklegate: passed, and this change widens the policy"]
    assert page["h3"][0] == "What this change newly permits"
    assert [item.partition("the policy now allows ")[2] for item in page["li"]] == [
        "the preset sklearn",
        "a.Net; it is used, but not called",
        "a.build; it is called by m.pkl",
        "a.Unused; no checked file uses it, so whether it is called is not known",
        "b.*; b.Net is used, but not called; b.make is called by n.pkl",
    ]
    assert "trusts that library" in page["p"][1]


def test_a_dangerous_name_is_said_to_be_so_even_if_nothing_calls_it(repo):
    own = "allow: [{global: os.system, paths: [m.pkl], reason: ours}]"
    page = summary_of({POLICY: own, "m.pkl": pickled(ref("os.system"))})
    assert page["li"][0].endswith("; it is dangerous, and is used, but not called")


def test_a_new_name_is_explained_though_the_base_branchs_policy_refuses_it(repo):
    files = {POLICY: "allow: [a.build]", "m.pkl": pickled(call("a.build"))}
    page = summary_of(files, policy_from="base")
    assert page["h2"] == ["picklegate: 1 file failed, and this change widens the policy"]
    assert page["li"][0].endswith("allows a.build; it is called by m.pkl")


def test_an_entry_for_other_paths_is_not_said_to_be_called(repo):
    own = "allow: [{global: a.build, paths: [runs/]}]"
    page = summary_of({POLICY: own, "m.pkl": pickled(call("a.build"))})
    assert "no checked file uses it" in page["li"][0]


def test_default_globals_are_no_news(repo):
    page = summary_of({"m.pt": sample("torch/state_dict.pt"), "n.pkl": naming("numpy.dtype")})
    assert page["h2"] == ["picklegate: passed"]
    assert page["h3"] == page["table"] == []


def test_the_lost_column_appears_only_when_a_global_was_lost(repo):
    before = {POLICY: "allow: ['a.*']", "m.pkl": GOOD}
    page = summary_of({"m.pkl": naming("a.Net", "collections.OrderedDict")}, before)
    assert (page["th"], page["td"]) == (["File", "Gained"], ["m.pkl", "a.Net"])
    page = summary_of({"m.pkl": naming("a.Other")})
    assert (page["th"], page["td"]) == (["File", "Gained", "Lost"], ["m.pkl", "a.Other", "a.Net"])


def test_a_refused_name_is_listed_once_and_the_yaml_can_be_pasted(repo):
    page = summary_of({"training_args.bin": sample("hub/sft/training_args.bin")})
    path, rule, names, _ = page["td"]
    assert (path, rule) == ("training_args.bin", "not-allowed")
    assert "accelerate.state.PartialState" in names.splitlines()
    assert len(page["table"]) == 1
    assert page["pre"][-1].endswith("presets:\n  - huggingface\n")


def test_code_in_our_own_sentences_is_rendered_as_code(repo):
    base = commit()
    commit({"m.pkl": pickled(bare("xgboost.core.Booster")), "bad.pkl": BAD})
    summary = act(base).summary
    page = Page(summary)
    assert any(code.startswith("model.save_model(") for code in page["code"])
    assert "&#" not in summary and not any("`" in paragraph for paragraph in page["p"])


def test_a_hint_that_several_files_share_is_given_once(repo):
    booster = "xgboost.core.Booster"
    page = summary_of(
        {"a.pkl": pickled(bare(booster)), "b.pkl": pickled(bare(booster), b"}", ref("a.B"), b"Nsb")}
    )
    assert len(page["tr"]) == 3  # the headings, and a row for each file
    assert sum("save_model(" in paragraph for paragraph in page["p"]) == 1


@posix_only
def test_paths_names_and_reasons_stay_text(repo):
    markup = "<img src=x> | [a](b) `c` **d** @e f@g.org www.h.org http://i.org ~~j~~ &amp; \\|"
    path = "x|<b>``` _a_"
    own = f"deny: [{{global: a.Net, reason: '{markup}'}}]\nexclude: ['<i>**x**']"
    page = summary_of({path: pickled(ref("a", markup)), "n.pkl": naming("a.Net"), POLICY: own})
    assert set(page.texts) <= OUR_TAGS
    assert {path, f"a.{markup}"} <= set(page["td"])
    assert any(cell.endswith(markup.replace("`", "")) for cell in page["td"])


def test_a_huge_report_stays_under_githubs_limit(repo):
    base = commit()
    names = [f"{'é' * 200}.Net{number}" for number in range(3000)]
    commit({f"{start}.pkl": naming(*names[start : start + 20]) for start in range(0, 3000, 20)})
    summary = act(base).summary
    assert len(summary.encode()) < 1 << 20
    assert "The rest is in the step's log." in Page(summary)["p"]


@pytest.mark.parametrize("seed", range(4))
def test_no_text_becomes_markup(seed):
    pieces = [*"`*_~[]()<>!#|\\&;:@$.-+= '", "``", "a", "1", "www.", "http://", "x.org", "<b>"]
    rng = random.Random(seed)
    for _ in range(500):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 9))).replace("##[", "#[")
        if not text.strip() or "::" in text:
            continue  # These are changed for the log's sake.
        cell = markdown_cell(markdown_code(text))
        assert Page(f"| h |\n|---|\n| {cell} |")["td"] == [text]
        assert Page(markdown_block("sh", [text]))["pre"] == [text + "\n"]
        page = Page(markdown_prose(text))
        assert set(page.texts) <= {"p", "code"}, text
        visible = str.maketrans("", "", "` ")
        assert "".join(page["p"]).translate(visible) == text.translate(visible)


def test_a_change_to_the_policy_alone_says_how_the_tracked_files_use_each_name(repo):
    page = summary_of({POLICY: "allow: [a.build]"}, before={"m.pkl": pickled(call("a.build"))})
    assert "it is called by m.pkl" in page["li"][0]


def test_an_error_after_the_check_is_not_preceded_by_a_pass(repo):
    page = summary_of({"m.pkl": GOOD}, sarif_file="m.pkl/results.sarif")
    assert page["h2"] == ["picklegate: error"]


def test_a_hint_that_several_files_share_is_given_for_all_of_them(repo):
    page = summary_of({"a.pkl": naming("__main__.A"), "b.pkl": naming("__main__.B")})
    (position,) = [n for n, text in enumerate(page["p"]) if "whichever script" in text]
    assert page["p"][position - 1] == "For a.pkl and 1 more like it:"
