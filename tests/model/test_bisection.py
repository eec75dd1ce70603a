import random

from pytest_xla_isolate._model.bisection import MOST_TRIALS, Culprits, find_culprits


def search(count, fails):
    trials = []

    def fails_after(tests):
        assert list(tests) == sorted(set(tests))
        assert tests not in trials
        trials.append(tests)
        return fails(set(tests))

    return find_culprits(count, fails_after), trials


def test_one_among_a_thousand_takes_twelve_trials_and_runs_each_test_about_once():
    for polluter in range(1000):
        found, trials = search(1000, lambda tests, polluter=polluter: polluter in tests)
        assert found == Culprits((polluter,))
        assert len(trials) <= 12
        assert sum(map(len, trials)) <= 1000


def test_no_earlier_test_is_to_blame():
    for count in (0, 1, 2, 1000):
        assert search(count, lambda tests: True) == (Culprits(()), [()])
        found, trials = search(count, lambda tests: False)
        assert found is None
        assert tuple(range(count)) in trials
        assert len(trials) <= 13


def test_the_smallest_of_several_causes_is_found():
    draw = random.Random(1)
    for _ in range(2000):
        count = draw.randint(5, 100)
        drawn, sizes = draw.sample(range(count), 5), draw.choice([[2], [3], [1, 2], [3, 1], [2, 3]])
        causes = [{drawn.pop() for _ in range(size)} for size in sizes]
        found, _ = search(count, lambda tests, causes=causes: any(c <= tests for c in causes))
        assert found == Culprits(tuple(sorted(min(causes, key=len))))


def test_whatever_the_test_does_the_answer_was_seen_and_the_search_ends():
    draw = random.Random(2)
    for _ in range(2000):
        chance, answers = draw.random(), {}

        def fails(tests, chance=chance, answers=answers):
            return answers.setdefault(tuple(sorted(tests)), draw.random() < chance)

        found, trials = search(draw.randint(0, 50), fails)
        assert len(trials) <= MOST_TRIALS
        assert answers[found.tests] if found else not any(answers.values())


def test_a_cause_that_builds_up_over_many_tests_is_given_up():
    found, trials = search(1000, lambda tests: len(tests) >= 600)
    assert not found.is_minimal
    assert 600 <= len(found.tests) < 1000
    assert len(trials) == MOST_TRIALS
