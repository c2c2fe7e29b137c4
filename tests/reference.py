"""What `topk` must return, a row at a time, sharing no code with the package."""

import numpy as np

FILL = 2**31 - 1
NAN_MARK = 0x3F3F3F3F


def bits(x):
    return x.view(f"u{x.itemsize}")


def ranked(row, k, largest=True, nan_rank=None, keep_first=0, keep_last=0):
    """The best k places of a row, best first."""
    with np.errstate(invalid="ignore"):
        cost = row.astype(np.float64) * (-1 if largest else 1)
    places = np.arange(len(row))
    is_kept = (places < keep_first) | (places >= len(row) - keep_last)
    nan, kept, numbers = (
        places[x] for x in (np.isnan(cost), ~np.isnan(cost) & is_kept, ~np.isnan(cost) & ~is_kept)
    )
    if 0 < k < len(numbers):
        # argpartition gives the selected values, and a stable sort settles the ties.
        worst = cost[numbers][np.argpartition(cost[numbers], k - 1)[k - 1]]
        numbers = numbers[cost[numbers] <= worst]
    numbers = numbers[np.argsort(cost[numbers], kind="stable")]
    order = {"first": [nan, kept, numbers], "skip": [kept, numbers]}
    return np.concatenate(order.get(nan_rank, [kept, numbers, nan]))[:k]


def best_of_blocks(row, size, largest, nan_rank):
    blocks = (row[at : at + size] for at in range(0, len(row), size))
    rule = "last" if nan_rank in ("last", "skip") else "first"
    return np.array(
        [bits(b)[ranked(b, 1, largest, rule)[0]] for b in blocks], bits(row).dtype
    ).view(row.dtype)


def topk(
    x, k, *, sorted=False, sorted_index=False, begin=None, end=None, indices_type="int64",
    output_idx_offset=None, idx_oob_fill_value=FILL, value_oob_fill_value=-np.inf,
    return_value=True, abort_when_nan_found=True, largest=True, nan_rank=None,
    page_table=None, page_size=None, page_rows=None, keep_first=0, keep_last=0, block_size=1,
):  # fmt: skip
    """In rank order if `sorted`, and otherwise in column order."""
    *leading, n = x.shape
    indices = np.full((*leading, k), idx_oob_fill_value, indices_type)
    values = np.full((*leading, k), value_oob_fill_value, x.dtype)
    limits = np.iinfo(indices_type)
    for number, at in enumerate(np.ndindex(*leading)):

        def entry(array, absent, number=number):
            return absent if array is None else int(array.reshape(-1)[number])

        low, high = (min(max(entry(*pair), 0), n) for pair in ((begin, 0), (end, n)))
        window = x[at][low:high]
        if block_size > 1:
            window, low = best_of_blocks(window, block_size, largest, nan_rank), 0
        with np.errstate(invalid="ignore"):
            has_nan = np.isnan(window.astype(np.float32)).any()
        if has_nan and not nan_rank:
            assert not abort_when_nan_found
            indices[at][:1], bits(values[at])[:1] = NAN_MARK, 2 ** (8 * x.itemsize - 1) - 1
            continue
        columns = low + ranked(window, k, largest, nan_rank, keep_first, keep_last)
        columns = columns if sorted else np.sort(columns)
        bits(values[at])[: len(columns)] = bits(window)[columns - low]
        offset, table = entry(output_idx_offset, 0), entry(page_rows, number)
        for slot, index in enumerate(column + offset for column in columns.tolist()):
            if page_table is not None:
                page, within = divmod(index, page_size)
                if not (0 <= table < page_table.shape[0] and 0 <= page < page_table.shape[1]):
                    continue
                index = int(page_table[table, page]) * page_size + within
            if limits.min <= index <= limits.max:
                indices[at][slot] = index
    return values if return_value else None, indices


def assert_same(result, wanted):
    np.testing.assert_array_equal(result.indices, wanted[1])
    if result.values is not None or wanted[0] is not None:
        np.testing.assert_array_equal(bits(result.values), bits(wanted[0]))
