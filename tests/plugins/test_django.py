"""pytest-django orders and selects tests whose classes it cannot see."""

import pytest

from tests.plugins.popular import DJANGO

pytestmark = pytest.mark.plugins

TESTS = """
from django.contrib.contenttypes.models import ContentType
from django.test import SimpleTestCase, TestCase, TransactionTestCase, tag

def test_no_database(): ContentType.objects.count()

class TestSimple(SimpleTestCase):
    def test_simple(self): pass

class TestTransaction(TransactionTestCase):
    @tag("slow")
    def test_transaction(self): assert ContentType.objects.exists()

@tag("slow")
class TestData(TestCase):
    @classmethod
    def setUpTestData(cls): ContentType.objects.create(model="made")
    def test_data(self): ContentType.objects.get(model="made")

@pytest.mark.django_db
def test_marked(): assert not ContentType.objects.filter(model="made")
"""


@pytest.mark.parametrize(
    ("args", "order"),
    [([], "data marked transaction no_database simple"), (["-mslow"], "data transaction")],
)
def test_classes_tags_and_the_database(suite, args, order):
    suite.write(DJANGO, name="conftest")
    suite.write(TESTS)
    plain = suite.run("-pdjango", *args)
    assert [*plain.outcomes] == [f"test_{name}" for name in order.split()]
    for mode in ("imports", "shared"):
        run = suite.run("-pdjango", f"--xla-isolate={mode}", *args)
        assert [*run.outcomes.items()] == [*plain.outcomes.items()], run.output
