"""Properties of the messages between processes."""

import contextlib
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_xla_isolate._model import events as e
from pytest_xla_isolate._process import wire
from tests.plain_data import plain

messages = st.lists(
    st.builds(e.Recorded, st.just("property"), st.text(max_size=8), plain), min_size=1, max_size=3
)


def read(chunks):
    decoder, received = wire.Decoder(e.Sent), []
    with contextlib.suppress(wire.Garbled):
        for chunk in chunks:
            for message in decoder.feed(chunk):
                received.append(message)
    return received


@settings(max_examples=25)
@given(messages, st.integers(1, 255))
def test_a_stream_cut_or_garbled_at_any_byte_gives_only_what_came_before(sent, flip):
    frames = [wire.encode(message) for message in sent]
    stream, ends = b"".join(frames), list(itertools.accumulate(map(len, frames)))
    for place in range(len(stream)):
        whole = sent[: sum(end <= place for end in ends)]
        assert read([stream[:place], stream[place:]]) == sent
        assert read([stream[:place]]) == whole
        assert read([stream[:place] + bytes([stream[place] ^ flip]) + stream[place + 1 :]]) == whole
