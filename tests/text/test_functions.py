import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from truth import brute_force

import shapband
from shapband import Embedding, explain_text
from shapband.games.text.similarity import tfidf

# Other tests' garbage may be collected at any time.
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
TEXT = "the film was not bad"


def mood(texts):
    return [text.count("good") + ("bad" in text) * (1.0 if "not" in text else -2.0) + len(text) / 99 for text in texts]


def chances(texts):
    return np.exp(found := np.outer(mood(texts), [-1, 0, 1])) / np.exp(found).sum(axis=1, keepdims=True)


def by_definition(model, text, index="shapley"):
    words = np.array(text.split())
    return brute_force(lambda masks: model([" ".join(words[mask]) for mask in masks]), len(words), index)


class Heard:
    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, texts):
        self.batches.append(texts)
        return self.model(texts)

    @property
    def texts(self):
        return [text for batch in self.batches for text in batch]


def test_values_equal_the_definition_and_every_call_is_counted():
    result = explain_text(model := Heard(mood), TEXT, batch_size=5)
    np.testing.assert_allclose(result.values, by_definition(mood, TEXT), atol=1e-12)
    assert (result.stop_reason, result.names, result.spans[1]) == ("exact", TEXT.split(), (4, 8))
    assert not result.standard_error.any()
    assert not result.noisy
    assert 32 < result.n_evals == len(model.texts) <= 32 + 8
    assert max(map(len, model.batches)) == 5


def test_coalitions_that_leave_one_prompt_are_paid_once():
    result = explain_text(model := Heard(mood), "good good good", budget=8)
    assert result.n_evals == len(model.texts) <= 4 + 8
    np.testing.assert_allclose(result.values, by_definition(mood, "good good good"))
    assert explain_text(model := Heard(mood), "good good good", noisy=False).n_evals == len(model.texts) == 4


def test_outputs_and_scales():
    truth = by_definition(chances, TEXT)
    np.testing.assert_allclose(explain_text(chances, TEXT).values, truth, atol=1e-12)
    predicted = explain_text(chances, TEXT, output="predicted", batch_size=1)
    assert predicted.output_names == [2]
    np.testing.assert_allclose(predicted.values, truth[:, 2], atol=1e-12)
    binary = explain_text(lambda texts: 1 / (1 + np.exp(np.outer(mood(texts), [1, -1]))), TEXT, scale="margin")
    np.testing.assert_allclose(binary.values, by_definition(mood, TEXT), atol=1e-12)


def test_a_list_of_one_output_keeps_its_axis(tmp_path):
    result = explain_text(chances, TEXT, output=[2], method="kernel", budget=24)
    assert (result.values.shape, result.base_value.shape, result.output_names) == ((5, 1), (1,), [2])
    one = explain_text(chances, TEXT, output=2, method="kernel", budget=24)
    result.save(tmp_path / "result")
    assert one.values.shape == (5,) and str(shapband.load(tmp_path / "result").select(2)) == str(one)
    assert result.to_frame().equals(one.to_frame()) and result.reasons().equals(one.reasons())


def test_a_fitted_pipeline_gives_its_classes():
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(CountVectorizer(), MultinomialNB()).fit(["bad film", "not bad", "was good"], [*"npp"])
    result = explain_text(model, TEXT)
    assert result.output_names == ["p"]
    np.testing.assert_allclose(result.values, by_definition(model.predict_proba, TEXT)[:, 1], atol=1e-12)


def test_a_pipeline_that_counts_words_is_sampled_cheaply_unless_it_has_a_budget():
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    text = "the film was not bad but its plot is thin and very slow"
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(C=30))
    model.fit(["bad film", "not bad", "thin and very slow", "its plot is good"], [0, 1, 0, 1])
    result, truth = explain_text(model, text, scale="prediction"), by_definition(model.predict_proba, text)[:, 1]
    assert (result.method, result.stop_reason) == ("kernel", "precision")
    np.testing.assert_allclose(result.values, truth, atol=0.05 * np.abs(truth).max())
    assert explain_text(model, text, budget=100).method == "surrogate"


@pytest.mark.parametrize(
    ("labels", "scale", "link"),
    [("npp", "prediction", "identity"), ("npp", "margin", "logit"), ("abc", "margin", None)],
)
def test_a_classifier_gives_its_probability_on_any_scale(labels, scale, link, tmp_path):
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(["bad film", "not bad", "was good"], [*labels])
    truth = model.predict_proba([TEXT])[0]
    one, every = (explain_text(model, TEXT, scale=scale, output=output) for output in (labels[1], "all"))
    assert (one.classes, one.link, one.probability) == (sorted(set(labels)), link, pytest.approx(truth[1]))
    np.testing.assert_allclose(every.probability, truth)
    one.to_html(tmp_path / "report.html")
    assert f"{truth[1]:.1%}" in str(one) and f"{truth[1]:.1%}" in (tmp_path / "report.html").read_text()


def test_a_long_prompt_ends_within_the_default_cap_and_says_so():
    weights = np.random.default_rng(0).normal(size=200)
    model = Heard(lambda texts: [np.sin(weights[[int(word) for word in text.split()]].sum()) for text in texts])
    with pytest.warns(shapband.GoalMissed, match="default cap"):
        result = explain_text(model, " ".join(map(str, range(200))))
    assert result.stop_reason == "budget"
    assert 1000 < result.n_evals == len(model.texts) <= 2500
    assert (result.standard_error > 0).all()


def noisy_mood(seed, spread=1.0):
    rng = np.random.default_rng(seed)
    return Heard(lambda texts: mood(texts) + spread * rng.normal(size=len(texts)))


@pytest.mark.parametrize(("text", "noisy"), [(TEXT, None), (TEXT, True), ("good good good bad", None)])
def test_a_model_that_varies_is_not_exact_and_its_intervals_hold(text, noisy):
    truth, covered = by_definition(mood, text), []
    for seed in range(60):
        result = explain_text(model := noisy_mood(seed), text, budget=100, noisy=noisy, rng=seed)
        assert result.noisy and "exact" not in (result.stop_reason, result.method)
        assert result.n_evals == len(model.texts) <= 100
        low, high = result.confidence_interval()
        covered += [(low <= truth) & (truth <= high)]
    assert np.mean(covered) >= 0.91


def test_a_noisy_run_that_reports_precision_has_it():
    result = explain_text(noisy_mood(0, 0.2), TEXT)
    low, high = result.confidence_interval()
    assert (result.stop_reason, result.noisy) == ("precision", True)
    assert (high - low).max() / 2 <= 0.05 * np.abs(result.values).max()


@pytest.mark.parametrize("noisy", [None, True])
def test_a_sampled_answer_is_not_scored_against_itself(noisy):
    rng = np.random.default_rng(0)
    model = Heard(lambda texts: [str(rng.random()) if text else "nothing" for text in texts])

    def same(reference, answer):
        return -1.0 if answer == "nothing" else float(answer == reference)

    result = explain_text(model, "a b", score=same, budget=60, noisy=noisy)
    assert result.noisy and result.prediction == 0
    assert result.n_evals == len(model.texts) <= 60


def test_a_noisy_run_is_replayed_and_resumed_from_an_archive(tmp_path):
    settings = {"text": "not bad", "archive": tmp_path / "archive"}
    first = explain_text(noisy_mood(0), budget=6000, **settings)  # over 999 repeats of a prompt
    again = explain_text(model := noisy_mood(1), budget=6000, **settings)
    np.testing.assert_array_equal(first.confidence_interval(), again.confidence_interval())
    assert len(model.texts) == 32
    larger = explain_text(model := noisy_mood(2), budget=7000, **settings)
    assert len(model.texts) <= larger.n_evals - first.n_evals + 32 + 100
    with pytest.warns(UserWarning, match="another model"):
        assert explain_text(mood, **settings).stop_reason == "exact"


def test_workers_repeat_prompts_and_store_the_repeats(tmp_path):
    def model(texts):
        return np.array(list(map(len, texts))) + np.random.default_rng().normal(size=len(texts))

    settings = {"text": "not bad", "budget": 200, "archive": tmp_path / "archive"}
    shared = explain_text(model, workers=2, **settings)
    assert shared.noisy and shared.n_evals > 150
    assert shared.values == pytest.approx([3.5, 3.5], abs=1)


def test_an_archive_of_the_first_release_serves(tmp_path):
    path, text = (
        shutil.copy(Path(__file__).parents[1] / "data" / "archive-v1.sqlite", tmp_path),
        "the film was not so bad",
    )
    model = Heard(lambda texts: [len(text) ** 2 for text in texts])
    result = explain_text(model, text, archive=path)
    assert len(model.texts) < 32
    np.testing.assert_allclose(result.values, by_definition(model, text))
    rng = np.random.default_rng(1)
    noisy = explain_text(
        lambda texts: [len(t) + rng.normal() for t in texts], "a very noisy judge", budget=99, archive=path
    )
    assert noisy.noisy


def shout(texts):
    return [f"I hear {text.upper()}" for text in texts]


def test_answers_are_scored_against_the_original_or_a_target():
    def shared(reference, answer):
        return len(set(reference.split()) & set(answer.split()))

    assert explain_text(shout, TEXT, score=shared).values == pytest.approx([1] * 5)
    assert explain_text(shout, TEXT, score=shared, target="BAD FILM").values == pytest.approx([0, 1, 0, 0, 1])
    embedding = Embedding(lambda texts: [[1, "NOT" in text] for text in texts])
    assert explain_text(shout, TEXT, score=embedding).values == pytest.approx([0, 0, 0, 1 - 0.5**0.5, 0])


def test_tfidf_equals_scikit_learn_on_each_pair():
    from sklearn.feature_extraction.text import TfidfVectorizer

    reference, answers = "Paris is the capital, the largest city.", ["the city of Paris, Paris", "London", "IS IT?"]
    vectors = [TfidfVectorizer().fit_transform([reference, answer]).toarray() for answer in answers]
    np.testing.assert_allclose(tfidf(reference, answers)[:, 0], [one @ other for one, other in vectors])
    assert 0 < tfidf("首都是巴黎", ["巴黎"])[0, 0] < tfidf("👍", ["👍"])[0, 0] == 1


def test_an_empty_answer_is_never_scored_unasked():
    def coy(texts):
        return ["yes" if "film" in text else None for text in texts]

    with pytest.raises(ValueError, match=r"refused '', or answered it with nothing.*unanswered=0"):
        explain_text(coy, TEXT, score="tfidf")
    with pytest.raises(ValueError, match="no answer to explain"):
        explain_text(coy, "no such word", score="tfidf", unanswered=0)
    assert explain_text(coy, TEXT, score="tfidf", unanswered=-1).values == pytest.approx([0, 2, 0, 0, 0])


def test_a_budget_that_just_covers_an_enumeration_still_checks_for_noise():
    result = explain_text(model := Heard(shout), TEXT, score="tfidf", budget=32)
    assert result.stop_reason == "exact"
    assert 32 < result.n_evals == len(model.texts) <= 40


def test_an_archive_serves_another_score_index_and_unit(tmp_path):
    path, text = tmp_path / "archive", "Not bad. Good film."
    explain_text(Heard(shout), text, score="tfidf", archive=path)
    for change in ({"score": lambda a, b: len(b)}, {"index": "banzhaf"}, {"target": "FILM"}, {"unit": "sentence"}):
        settings = {"score": "tfidf", "noisy": False} | change
        result = explain_text(model := Heard(shout), text, archive=path, **settings)
        assert len(model.texts) == 3
        np.testing.assert_array_equal(result.values, explain_text(shout, text, **settings).values)


def test_an_archive_resumes_after_a_failure_and_serves_no_other_model(tmp_path):
    path, text = tmp_path / "archive", "the film was not bad and the cast was really very good"
    settings = {"budget": 200, "batch_size": 10, "archive": path}
    with pytest.raises(ValueError, match="returned nan"):
        explain_text(
            first := Heard(lambda texts: np.array(mood(texts)) * [1, np.nan][len(first.texts) > 99]), text, **settings
        )
    resumed = explain_text(second := Heard(mood), text, **settings)
    stored = len(first.texts) - len(first.batches[-1])
    assert len(second.texts) <= resumed.n_evals - stored + 3 + stored / 4 + 3  # other code is checked thoroughly
    np.testing.assert_array_equal(resumed.values, explain_text(mood, text, budget=200).values)

    def other(texts):
        return np.add(mood(texts), ["cast" in text and 2 < len(text.split()) < 11 for text in texts])

    with pytest.warns(UserWarning, match="another model"):
        result = explain_text(other, text, **settings)
    np.testing.assert_array_equal(result.values, explain_text(other, text, budget=200).values)


def test_workers_give_the_same_answer_and_fill_the_archive(tmp_path):
    heard = []

    def model(texts):
        heard.extend(texts)
        return [len(text) ** 0.5 for text in texts]

    shared = explain_text(model, TEXT, workers=2, archive=tmp_path / "archive")
    heard.clear()
    alone = explain_text(model, TEXT, archive=tmp_path / "archive")
    assert (alone.n_evals, len(heard)) == (shared.n_evals, 3)
    np.testing.assert_allclose(shared.values, by_definition(model, TEXT))


@pytest.mark.parametrize(
    ("model", "settings", "error", "message"),
    [
        (shout, {}, TypeError, "score='tfidf'"),
        (mood, {"score": "tfidf"}, TypeError, "one string for each"),
        (lambda texts: [1.0], {}, ValueError, "shape"),
        (shout, {"score": "bleu"}, ValueError, "score='bleu'"),
        (shout, {"score": "logprob"}, ValueError, "needs a language model"),
        (shout, {"target": " "}, ValueError, "target=' '"),
        (shout, {"score": "tfidf", "scale": "margin"}, ValueError, "for classifiers"),
        (object(), {}, TypeError, "Endpoint"),
        (lambda texts: 1 / 0, {"score": "tfidf", "budget": 3}, ValueError, "least budget"),
    ],
)
def test_bad_arguments_are_named(model, settings, error, message):
    with pytest.raises(error, match=message):
        explain_text(model, TEXT, **settings)


def test_printing_marks_each_span_and_colours_only_a_terminal(monkeypatch):
    result = explain_text(lambda texts: [3 * ("up" in t) - 1.5 * ("down" in t) for t in texts], "up \x1b[2J\ndown")
    assert "up[+++] \\x1b[2J[~]\ndown[--]\n" in str(result)
    assert "\x1b" not in str(result)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "")
    assert "mup\x1b[0m[+++]" in str(result)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in str(result)


def test_a_saved_result_keeps_its_text(tmp_path):
    (result := explain_text(mood, TEXT)).save(tmp_path / "result")
    loaded = shapband.load(tmp_path / "result")
    assert (loaded.text, loaded.spans, str(loaded)) == (TEXT, result.spans, str(result))


def test_the_explained_answer_is_kept_and_printed_as_plain_text(tmp_path):
    result = explain_text(shout, TEXT, score="tfidf")
    assert result.answer == "I hear THE FILM WAS NOT BAD"
    assert "Answer explained: I hear THE FILM WAS NOT BAD\n" in str(result)
    explain_text(shout, TEXT, target="BAD\x1b[2J\nFILM").save(tmp_path / "saved")
    assert "Answer explained: BAD\\x1b[2J\n  FILM\n" in str(shapband.load(tmp_path / "saved"))
    scored = explain_text(mood, TEXT)
    assert scored.answer is None and "Answer" not in str(scored)
