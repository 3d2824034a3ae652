"""Small kernels over a paged cache and over packed sequences, with switches that plant faults, and their specs."""

import itertools

import torch

from kernelgate import Batch, Case, Input, Output, Spec

PAGE = 16


def _attend(q, keys, values):
    return (keys @ q / 4).softmax(0) @ values


def gathering(q, k, v, table, lens, longest=None):
    """The formula, which never computes with an unused slot."""
    rows = [[pool[table[at, : -(-n // PAGE)].long()].flatten(0, 1)[:n] for pool in (k, v)] for at, n in _each(lens)]
    return torch.stack([_attend(query, *row) for query, row in zip(q, rows, strict=True)])


def masking(q, k, v, table, lens, longest=None):
    """The formula, which multiplies the values in unused slots by 0."""
    keys, values = (pool[table.long()].flatten(1, 2) for pool in (k, v))
    hidden = torch.arange(keys.shape[1], device=q.device) >= lens[:, None]
    return ((keys @ q[..., None] / 4)[..., 0].masked_fill(hidden, -torch.inf).softmax(1)[:, None] @ values)[:, 0]


def _each(lens):
    return enumerate(lens.tolist())


def decoder(tail=False, parts=lambda *_: 1):
    """With `tail`, it reads whole pages. `parts` takes the table, the maximum and a sequence's number."""

    def decode(q, k, v, table, lens, longest=None):
        rows = []
        with torch.autocast(q.device.type, enabled=False):
            for at, length in _each(lens):
                pages = table[at, : -(-length // PAGE)].long()
                keys, values = (pool[pages].flatten(0, 1)[: None if tail else length].float() for pool in (k, v))
                hidden = torch.arange(len(keys), device=q.device) >= length
                weights = (keys * q[at].float() / 4).sum(1).masked_fill(hidden, -torch.inf).softmax(0)
                rows.append(sum(x.sum(0) for x in (weights[:, None] * values).chunk(parts(table, longest, at))))
        return torch.stack(rows).to(q.dtype)

    return decode


def paged_inputs(draw, lens=(70, 1, 35)):
    count = len(lens)
    return {
        "q": draw.normal(count, 24),
        "k": draw.normal(6 * count, PAGE, 24),
        "v": draw.normal(6 * count, PAGE, 24),
        "table": draw.permutation(6 * count, dtype=torch.int32).view(count, 6),
        "lens": draw.int32(lens),
        "longest": max(lens),
    }


PAGED = Spec(
    kernel=decoder(),
    inputs=[
        Input("q", ("sequence", "dim")),
        Input("k", ("page", "slot", "dim")),
        Input("v", ("page", "slot", "dim")),
        Input("table", ("sequence", "column"), dtype=torch.int32),
        Input("lens", ("sequence",), dtype=torch.int32),
    ],
    outputs=[Output("out", ("sequence", "dim"))],
    make_inputs=paged_inputs,
    cases=[Case("ragged", probe=True, ordinary=False, loose=True)],
    reference=gathering,
    batch=Batch("sequence", pages={"page": "table"}, maxima={"longest": "lens"}),
)


def centred(x, sums, exact=False):
    """Takes each packed sequence's mean from its rows."""
    return torch.cat([rows - rows.mean(0) for rows in x.split(sums.diff().tolist())])


def centring(tile_start=lambda start, exact: 0):
    """Adds up in tiles of 8 rows, whose edges lie `tile_start` rows before the sequence's first."""

    def centre(x, sums, exact=False):
        found = []
        for start, end in itertools.pairwise(sums.tolist()):
            rows = x[start:end].float()
            tiles = rows.tensor_split(list(range(-tile_start(start, exact) % 8, len(rows), 8)))
            found.append(rows - sum(tile.sum(0) for tile in tiles) / max(len(rows), 1))
        return torch.cat(found).to(x.dtype)

    return centre


PACKED = Spec(
    kernel=centring(),
    inputs=[Input("x", ("token", "dim"), "dx"), Input("sums", ("sequence",), dtype=torch.int32)],
    outputs=[Output("out", ("token", "dim"), differentiable=True)],
    make_inputs=lambda draw: {"x": draw.normal(90, 24), "sums": draw.int32([0, 21, 21, 61, 90])},
    cases=[Case("ragged", probe=True, ordinary=False)],
    reference=centred,
    batch=Batch("sequence", invariant="exact", packed={"token": "sums"}),
)
