"""Frames that spell their own number, and recordings made of them."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERA, FPS, BITS = "observation.images.top", 30, 8


def pictures(values):
    """Each bit is a stripe."""
    stripes = 255 * np.unpackbits(np.uint8(values)[:, None], axis=1).repeat(8, 1)
    return np.ascontiguousarray(np.broadcast_to(stripes[:, None, :, None], (len(stripes), 32, 8 * BITS, 3)))


def numbers(frames):
    return np.packbits(frames[:, 16, 4::8, 0] > 127, axis=1)[:, 0]


def write_film(path, shown, first=0):
    """Frame n is shown at (n - first) / 30 s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, width=8 * BITS, height=32, options={"g": "4"})
        for number, picture in zip(shown, pictures(list(shown)), strict=True):
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts = number - first
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_lerobot(root, version, clocks, filmed=None, kept=None, starts=None):
    """An episode for each clock, with `filmed` frames of which the rows belong to those `kept`.

    A row's state says which.
    """
    filmed, kept = filmed or list(map(len, clocks)), kept or [np.arange(len(clock)) for clock in clocks]
    edges, shared, records, tables = np.cumsum([0, *filmed]).tolist(), version == "v3.0", [], []
    for index, (clock, frames) in enumerate(zip(clocks, kept, strict=True)):
        shown = (edges[index] + frames).astype(np.float32)
        columns = {"observation.state": shown, "action": np.sin(shown), "timestamp": np.float32(clock)}
        tables.append(pa.table(columns | {"episode_index": [index] * len(clock)}))
        records.append({"episode_index": index, "length": len(clock)})
        start = (starts or edges)[index]
        span = {"from_timestamp": start / FPS, "to_timestamp": (start + filmed[index]) / FPS}
        if shared:
            records[-1] |= {
                f"videos/{CAMERA}/{key}": x for key, x in (span | {"chunk_index": 0, "file_index": 0}).items()
            }
            records[-1] |= {"data/chunk_index": 0, "data/file_index": 0}
    for folder in ("data", "meta/episodes/chunk-000" if shared else "meta"):
        (root / folder).mkdir(parents=True)
    if shared:
        pq.write_table(pa.concat_tables(tables), root / "data/0.parquet")
        pq.write_table(pa.Table.from_pylist(records), root / "meta/episodes/chunk-000/file-000.parquet")
        write_film(root / f"videos/{CAMERA}/0.mp4", range(edges[-1]))
    else:
        (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))
        for index, table in enumerate(tables):
            pq.write_table(table, root / f"data/{index}.parquet")
            write_film(root / f"videos/{CAMERA}/{index}.mp4", range(*edges[index : index + 2]), edges[index])
    features = {name: {"dtype": "float32", "shape": [1]} for name in ("observation.state", "action", "timestamp")}
    number = "{file_index}" if shared else "{episode_index}"
    info = {
        "codebase_version": version,
        "fps": FPS,
        "data_path": f"data/{number}.parquet",
        "video_path": f"videos/{{video_key}}/{number}.mp4",
        "features": features | {CAMERA: {"dtype": "video", "shape": [32, 8 * BITS, 3]}},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def edit_info(root, edit=None, **changes):
    info = json.loads((root / "meta/info.json").read_text()) | changes
    if edit:
        edit(info["features"])
    (root / "meta/info.json").write_text(json.dumps(info))
