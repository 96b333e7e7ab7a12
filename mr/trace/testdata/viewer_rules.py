"""Checks each pickle on standard input against what PyTorch's memory viewer needs, and prints their live peaks."""
import io
import json
import pickle
import pickletools
import sys

OPCODES = set("""PROTO STOP MARK EMPTY_DICT EMPTY_LIST SETITEM SETITEMS APPEND APPENDS TUPLE2 NEWTRUE NEWFALSE
    BININT1 BININT2 BININT LONG1 BINFLOAT BINUNICODE BINGET LONG_BINGET MEMOIZE SHORT_BINUNICODE FRAME""".split())


def need(thing, keys):
    assert set(keys.split()) <= thing.keys(), (keys, thing)
    for frame in thing.get("frames", []):
        assert {"filename", "name", "line"} <= frame.keys(), frame


def covered(ranges, lo, hi):
    for start, end in sorted(ranges):
        if start <= lo < end:
            lo = end
    return lo >= hi


def check(snapshot):
    """Starts from the segments and undoes the history, as the viewer does."""
    reserved, live, end = [], {}, 0
    for segment in snapshot["segments"]:
        need(segment, "device address total_size stream blocks")
        assert segment["device"] < len(snapshot["device_traces"])
        assert segment["address"] >= end, "segments overlap"
        end = segment["address"]
        for block in segment["blocks"]:
            need(block, "size state requested_size")
            assert block["address"] == end and block["size"] > 0, "blocks do not tile their segment"
            if block["state"] != "inactive":
                assert block["requested_size"] <= block["size"]
                live[end] = block["requested_size"]
            end += block["size"]
        assert end == segment["address"] + segment["total_size"] <= 2**53
        reserved.append((segment["address"], end))

    peak, completed = sum(live.values()), set()
    for entry in reversed([entry for trace in snapshot["device_traces"] for entry in trace]):
        need(entry, "action addr size stream")
        action, lo, hi = entry["action"], entry["addr"], entry["addr"] + entry["size"]
        if action == "alloc":
            assert live.pop(lo) == entry["size"]
        elif action == "free_requested":
            completed.remove(lo)
        elif action == "free_completed":
            assert covered(reserved, lo, hi) and hi <= 2**53, ("a block is in no segment", entry)
            assert lo not in live and all(a >= hi or a + n <= lo for a, n in live.items()), ("blocks overlap", entry)
            live[lo] = entry["size"]
            completed.add(lo)
            peak = max(peak, sum(live.values()))
        elif action in ("segment_free", "segment_unmap"):
            reserved.append((lo, hi))
        elif action in ("segment_alloc", "segment_map"):
            assert not any(lo <= addr < hi for addr in live), ("a block is older than its segment", entry)
            reserved = [(a, b) for x, y in reserved for a, b in ((x, min(y, lo)), (max(x, hi), y)) if a < b]
    assert not completed, "a free was never requested"
    return peak


data = sys.stdin.buffer.read()
stream, peaks = io.BytesIO(data), []
while (start := stream.tell()) < len(data):
    assert 2 <= data[start + 1] <= 4, "protocol"
    assert {op.name for op, _, _ in pickletools.genops(stream)} <= OPCODES
    peaks.append(check(pickle.loads(data[start:stream.tell()])))
print(json.dumps(peaks))
