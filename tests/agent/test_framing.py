"""Frames arrive whole and in order, wherever the stream is split and whatever a shell adds to it."""

from hypothesis import given
from hypothesis import strategies as st
from support.streams import split

from prefect_horovod.agent.framing import Decoder, encode

ANY_TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udcff"))
MESSAGES = st.dictionaries(ANY_TEXT, st.none() | st.integers() | ANY_TEXT | st.lists(ANY_TEXT), max_size=3)
DECOY = encode({"id": 666})
# Noise may look like the start of a frame, and a log may hold a whole one.
NOISE = st.binary(max_size=30) | st.integers(0, len(DECOY) - 1).map(lambda size: DECOY[:size] + b"\n")
FRAMES = st.tuples(MESSAGES, st.binary(max_size=60) | st.just(DECOY))


def frame_of(message, blob):
    return encode({"message": message, "blob": blob})


def decode(pieces):
    decoder = Decoder()
    return [frame for piece in pieces for frame in decoder.feed(piece)]


@given(st.lists(st.tuples(NOISE, FRAMES), max_size=4), st.data())
def test_noise_between_frames_is_passed_over(parts, data):
    stream = b"".join(noise + frame_of(*frame) for noise, frame in parts)
    arrived = [(fields["message"], blob) for fields, blob in decode(data.draw(split(stream)))]
    assert arrived == [frame for _, frame in parts]


@given(MESSAGES, st.binary(max_size=60), st.data())
def test_a_frame_that_noise_broke_into_is_dropped_and_the_next_arrives(message, blob, data):
    frame = frame_of(message, blob + b".")
    place = data.draw(st.integers(1, len(frame) - 1))
    stream = frame[:place] + b"You have mail\n" + frame[place:] + encode({"id": 2})
    assert decode(data.draw(split(stream))) == [({"id": 2}, b"")]
