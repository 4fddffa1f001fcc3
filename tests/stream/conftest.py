from contextlib import ExitStack

import pytest

from malus.stream.publisher import Publisher
from malus.stream.subscriber import Subscriber
from tests.stream.support import ANY_PORT, PLANES, wait_until


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def publisher(stack):
    publisher = stack.enter_context(Publisher(ANY_PORT, PLANES, description={"source": "test"}))
    yield publisher
    publisher.check()


@pytest.fixture
def subscribe(stack):
    def subscribe(publisher, timeout=5, **options):
        before = publisher.subscribers
        subscriber = stack.enter_context(Subscriber(publisher.endpoint, timeout=timeout, **options))
        wait_until(lambda: publisher.subscribers == before + 1)
        return subscriber

    return subscribe


@pytest.fixture(params=[True, False], ids=["shared", "tcp"])
def shared(request):
    return request.param
