"""Cuts a smaller, valid JPEG out of a baseline one, by copying runs of its bits.

A scan is one stream of Huffman codes for rows of units (MCUs), and each block's DC value is coded as a difference from
the last. An entry point holds the place of a unit in that stream and the DC values there. It takes 64 bits: 28 for
the place in bits, and 12 for each component's value. Each row has one every few units, and one at its end.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import BYTES, allocating_step, int64, kernel, step, uint64

Bytes = NDArray[np.uint8]
Numbers = NDArray[np.int64]

# The places in a layout, which holds what a header says.
WIDTH, HEIGHT, UNIT_WIDTH, UNIT_HEIGHT, _COLUMNS, _ROWS, _BLOCKS, _RESTART_ROWS, _FRAME, _SCAN, _DATA = range(11)
_TABLES = 11  # where each of four DC and four AC tables is defined
_BLOCK_COMPONENTS, _BLOCK_DC_TABLES, _BLOCK_AC_TABLES = 19, 29, 39  # for each of a unit's blocks
_MOST_BLOCKS = 10
LAYOUT_SIZE = 49

_APP0, _APP14, _QUANTISATION, _HUFFMAN, _RESTARTS, _START_OF_SCAN, _END = 0xE0, 0xEE, 0xDB, 0xC4, 0xDD, 0xDA, 0xD9
_BASELINE, _EXTENDED = 0xC0, 0xC1
_PLACE_BITS, _VALUE_BITS = 28, 12
_MOST_BYTES = (1 << (_PLACE_BITS - 3)) - 1
_VALUE_OFFSET = 1 << (_VALUE_BITS - 1)
_DC_SIZES = 12
_QUICK_BITS = 9  # codes up to this length take one look-up
_FAILED = -1
_ONES, _LOW_SEVENS = 0x0101010101010101, 0x7F7F7F7F7F7F7F7F  # in each byte of a word

# The places in a decoding table. For each length it has the first code that is longer, and where its symbols begin.
_LIMITS, _OFFSETS, _SYMBOLS = 1 << _QUICK_BITS, (1 << _QUICK_BITS) + 17, (1 << _QUICK_BITS) + 34
_TABLE_SIZE = _SYMBOLS + 256

# A table of skips passes several AC codes at once. An entry has three bytes: the bits used, the coefficients passed,
# and the coefficients passed before its last code.
_SKIP_BITS = 11
_END_OF_BLOCK = 128  # added to the coefficients passed
_NO_SKIP = 0xFF << 16  # for a longer code
_SPARE_BYTES = 512  # follow the unstuffed data. A block takes at most 64 codes of 31 bits, and a window 8 bytes more.


@step
def _byte(data: Bytes, at: int) -> int:
    """Everything past the end reads as 0."""
    return int64(data[uint64(at)]) if uint64(at) < uint64(len(data)) else 0


@step
def _word(data: Bytes, at: int) -> int:
    return _byte(data, at) << 8 | _byte(data, at + 1)


@step
def _eight_bytes(data: Bytes, at: int) -> int:
    """The compiler makes this one load and a byte swap. The callers have checked that all eight are there."""
    word = uint64(0)
    for byte in range(8):
        word = word << uint64(8) | uint64(data[uint64(at + byte)])
    return word


@step
def _holds_ff(word: int) -> bool:
    """Adding 1 to the low seven bits of a byte carries into the eighth only if all are set."""
    carries = (word & uint64(_LOW_SEVENS)) + uint64(_ONES)
    return carries & word & ~uint64(_LOW_SEVENS) != 0


# Reading the header


@step
def _symbol_count(data: Bytes, table_at: int) -> int:
    count = 0
    for length in range(1, 17):
        count += _byte(data, table_at + length)
    return count


@step
def _note_huffman_tables(data: Bytes, at: int, end: int, layout: Numbers) -> bool:
    while at < end:
        is_ac, number = _byte(data, at) >> 4, _byte(data, at) & 15
        count = _symbol_count(data, at)
        if is_ac > 1 or number > 3 or count > 256:
            return False
        layout[_TABLES + 4 * is_ac + number] = at
        at += 17 + count
    return at == end


@step
def _note_units(data: Bytes, layout: Numbers) -> bool:
    """Work out the grid of units, and the component and tables of each block in one."""
    frame, scan = layout[_FRAME], layout[_SCAN]
    components = _byte(data, frame + 9)
    is_plain_scan = _byte(data, scan + 4) == components and _word(data, layout[_DATA] - 3) == 63
    if _byte(data, frame + 4) != 8 or (components != 1 and components != 3) or not is_plain_scan:
        return False
    blocks, most_across, most_down = 0, 1, 1
    for component in range(components):
        sampling = _byte(data, frame + 11 + 3 * component) if components > 1 else 0x11
        across, down = sampling >> 4, sampling & 15
        dc_table, ac_table = _byte(data, scan + 6 + 2 * component) >> 4, _byte(data, scan + 6 + 2 * component) & 15
        is_in_order = _byte(data, scan + 5 + 2 * component) == _byte(data, frame + 10 + 3 * component)
        if not is_in_order or not 0 < across * down <= _MOST_BLOCKS - blocks or dc_table > 3 or ac_table > 3:
            return False
        for _ in range(across * down):
            layout[_BLOCK_COMPONENTS + blocks] = component
            layout[_BLOCK_DC_TABLES + blocks] = dc_table
            layout[_BLOCK_AC_TABLES + blocks] = 4 + ac_table
            blocks += 1
        most_across, most_down = max(most_across, across), max(most_down, down)
    layout[_BLOCKS] = blocks
    layout[HEIGHT], layout[WIDTH] = _word(data, frame + 5), _word(data, frame + 7)
    layout[UNIT_WIDTH], layout[UNIT_HEIGHT] = 8 * most_across, 8 * most_down
    layout[_COLUMNS] = -(-layout[WIDTH] // layout[UNIT_WIDTH])
    layout[_ROWS] = -(-layout[HEIGHT] // layout[UNIT_HEIGHT])
    return layout[_COLUMNS] > 0 and layout[_ROWS] > 0


@step
def _read_header(data: Bytes, layout: Numbers) -> bool:
    """Say whether the file can be cut. Restart markers may stand only at the ends of rows."""
    layout[:] = 0
    at, restart_units = int64(2), 0
    while layout[_SCAN] == 0:
        marker, end = _byte(data, at + 1), at + 2 + _word(data, at + 2)
        if _byte(data, at) != 0xFF or not at + 4 <= end <= len(data) <= _MOST_BYTES:
            return False
        if marker in (_BASELINE, _EXTENDED) and layout[_FRAME] == 0 and end - at >= 13:
            layout[_FRAME] = at
        elif marker == _HUFFMAN:
            if not _note_huffman_tables(data, at + 4, end, layout):
                return False
        elif marker == _RESTARTS:
            restart_units = _word(data, at + 4)
        elif marker == _START_OF_SCAN:
            layout[_SCAN], layout[_DATA] = at, end
        elif marker != _QUANTISATION and marker != 0xFE and not _APP0 <= marker <= 0xEF:
            return False
        at = end
    if layout[_FRAME] == 0 or not _note_units(data, layout) or restart_units % layout[_COLUMNS]:
        return False
    layout[_RESTART_ROWS] = restart_units // layout[_COLUMNS]
    return True


# Huffman tables


@step
def _fill_decoding_table(data: Bytes, at: int, table: NDArray[np.int32]) -> bool:
    """A quick entry is a symbol's code length times 256 plus the symbol, or 0 for a longer code."""
    table[:] = 0
    code, count = 0, 0  # count stays within 256, which _note_huffman_tables has checked
    for length in range(1, 17):
        table[_OFFSETS + length] = count - code
        for _ in range(_byte(data, at + length)):
            if code + 1 >= 1 << length:  # the code of all ones is never used
                return False
            symbol = _byte(data, at + 17 + count)
            table[_SYMBOLS + count] = symbol
            if length <= _QUICK_BITS:
                spare_bits = _QUICK_BITS - length
                table[code << spare_bits : (code + 1) << spare_bits] = length << 8 | symbol
            code, count = code + 1, count + 1
        table[_LIMITS + length] = code
        code <<= 1
    return True


@step
def _fill_decoding_tables(data: Bytes, layout: Numbers, tables: NDArray[np.int32]) -> bool:
    filled = 0
    for block in range(layout[_BLOCKS]):
        for number in (layout[_BLOCK_DC_TABLES + block], layout[_BLOCK_AC_TABLES + block]):
            at = layout[_TABLES + number]
            if not filled >> number & 1 and (at == 0 or not _fill_decoding_table(data, at, tables[number])):
                return False
            filled |= 1 << number
    return True


@step
def _decoded_symbol(bits: int, tables: NDArray[np.int32], number: int) -> int:
    """Return the entry for the code that 16 `bits` begin with, or 0 if there is none."""
    entry = int64(tables[number, uint64(bits >> (16 - _QUICK_BITS))])
    if entry:
        return entry
    for length in range(_QUICK_BITS + 1, 17):
        code = bits >> (16 - length)
        if code < tables[number, _LIMITS + length]:
            return length << 8 | tables[number, _SYMBOLS + ((code + tables[number, _OFFSETS + length]) & 255)]
    return 0


@step
def _complete_dc_table(data: Bytes, at: int, definition: Bytes, codes: Numbers) -> int:
    """Write a DC table that has every size of difference, and return its bytes. `codes` get length << 16 | code.

    An optimised table may lack a size that a new difference needs. Its code of all ones is free, so the missing sizes
    fit there as longer codes, and no other code moves.
    """
    codes[:] = 0
    code, count, longest = 0, 0, 0
    definition[0] = _byte(data, at)
    for length in range(1, 17):
        definition[length] = _byte(data, at + length)
        for _ in range(_byte(data, at + length)):
            size = _byte(data, at + 17 + count)
            if size >= _DC_SIZES or codes[size]:  # so count stays within _DC_SIZES
                return _FAILED
            definition[17 + count], codes[size] = size, length << 16 | code
            code, count, longest = code + 1, count + 1, length
        code <<= 1
    length = longest + 4
    if count < _DC_SIZES and length > 16:
        return _FAILED
    code >>= max(0, 17 - length)
    for size in range(_DC_SIZES):
        if not codes[size]:
            definition[length] += 1
            definition[17 + count], codes[size] = size, length << 16 | code
            code, count = code + 1, count + 1
    return 17 + count


# Reading bits. A place is a byte's offset times 8 plus a bit, and never lies in the 0 that is stuffed after an FF.


@step
def _bits_at(data: Bytes, place: int) -> int:
    """Return the next 32 bits."""
    at, gathered = place >> 3, 0
    for _ in range(5):
        byte = _byte(data, at)
        gathered = gathered << 8 | byte
        at += 2 if byte == 0xFF else 1
    return gathered >> (8 - (place & 7)) & 0xFFFFFFFF


@step
def _advanced(data: Bytes, place: int, bits: int) -> int:
    at, bit = place >> 3, (place & 7) + bits
    for _ in range(bit >> 3):
        at += 2 if _byte(data, at) == 0xFF else 1
    return at << 3 | bit & 7


@step
def _difference(bits: int, tables: NDArray[np.int32], number: int) -> tuple[int, int]:
    """Return how many of 32 `bits` a block's DC code takes, and the difference that it holds."""
    entry = _decoded_symbol(bits >> 16, tables, number)
    length, size = entry >> 8, entry & 255
    if length == 0 or size >= _DC_SIZES:
        return _FAILED, 0
    difference = bits >> (32 - length - size) & ((1 << size) - 1)
    if size and difference < 1 << (size - 1):
        difference -= (1 << size) - 1
    return length + size, difference


@step
def _after_coefficients(data: Bytes, place: int, tables: NDArray[np.int32], number: int) -> int:
    """Pass over a block's 63 AC coefficients without working out their values."""
    at, buffer, buffered, used = place >> 3, 0, -(place & 7), 0
    coefficient = 1
    while coefficient < 64:
        if buffered < 32:
            while buffered <= 48:
                byte = _byte(data, at)
                buffer, buffered = (buffer & 0xFFFFFFFFFFFFFF) << 8 | byte, buffered + 8
                at += 2 if byte == 0xFF else 1
        entry = _decoded_symbol(buffer >> (buffered - 16) & 0xFFFF, tables, number)
        zeros, size = entry >> 4 & 15, entry & 15
        if entry == 0:
            return _FAILED
        buffered, used = buffered - (entry >> 8) - size, used + (entry >> 8) + size
        if size == 0 and zeros != 15:
            break
        coefficient += zeros + 1
    return _advanced(data, place, used) if coefficient <= 64 else _FAILED


# Finding entry points


@step
def _packed(place: int, values: Numbers) -> int:
    entry = place
    for component in range(3):
        entry |= (values[component] + _VALUE_OFFSET) << (_PLACE_BITS + _VALUE_BITS * component)
    return entry


@step
def _unpack(entry: int, values: Numbers) -> int:
    for component in range(3):
        values[component] = (entry >> (_PLACE_BITS + _VALUE_BITS * component) & (2 * _VALUE_OFFSET - 1)) - _VALUE_OFFSET
    return entry & ((1 << _PLACE_BITS) - 1)


@step
def _unstuff(data: Bytes, at: int, plain: Bytes, ff_places: NDArray[np.int32]) -> tuple[int, int, int]:
    """Copy the codes up to the next marker without their stuffing, and note where each FF lies in `plain`.

    Return the bytes copied, the number of FFs, and the marker's place. The caller has made room for all of `data`.
    """
    size, ffs = 0, 0
    while at + 1 < len(data):
        while at + 8 < len(data):
            word = _eight_bytes(data, at)
            if _holds_ff(word):
                break
            for byte in range(8):
                plain[uint64(size + byte)] = word >> uint64(56 - 8 * byte)
            at, size = at + 8, size + 8
        while at + 1 < len(data) and data[uint64(at)] != 0xFF:
            plain[uint64(size)], at, size = data[uint64(at)], at + 1, size + 1
        if _word(data, at) != 0xFF00 or at + 1 >= len(data):
            break
        plain[uint64(size)], ff_places[uint64(ffs)] = 0xFF, size
        at, size, ffs = at + 2, size + 1, ffs + 1
    for spare in range(size, size + _SPARE_BYTES):
        plain[spare] = 0
    return size, ffs, at


@step
def _skip_of(entry: int) -> tuple[int, int]:
    """Return the bits and the coefficients that one AC code passes."""
    zeros, size = entry >> 4 & 15, entry & 15
    return (entry >> 8) + size, _END_OF_BLOCK if size == 0 and zeros != 15 else zeros + 1


@step
def _fill_skips(tables: NDArray[np.int32], number: int, skips: NDArray[np.uint32]) -> None:
    """Only the last code's extra bits may lie outside an index."""
    for index in range(1 << _SKIP_BITS):
        skip, used, passed = _NO_SKIP, 0, 0
        while used < _SKIP_BITS and passed < 64:
            entry = _decoded_symbol(index << (16 - _SKIP_BITS + used) & 0xFFFF, tables, number)
            if entry == 0 or used + (entry >> 8) > _SKIP_BITS:
                break
            bits, coefficients = _skip_of(entry)
            skip = passed << 16 | (passed + coefficients) << 8 | used + bits
            used, passed = used + bits, passed + coefficients
        skips[index] = skip


@step
def _window(plain: Bytes, place: int) -> int:
    """Return at least the next 57 bits, from the top of a word."""
    return _eight_bytes(plain, place >> 3) << uint64(place & 7)


@step
def _after_plain_coefficients(plain: Bytes, place: int, tables: Any, number: int, skips: NDArray[np.uint32]) -> int:
    window, coefficient = _window(plain, place), 1
    while coefficient < 64:
        skip = int64(skips[window >> uint64(64 - _SKIP_BITS)])
        bits, coefficients = skip & 0xFF, skip >> 8 & 0xFF
        if coefficient + (skip >> 16) >= 64:  # its last code belongs to the next block, or it is _NO_SKIP
            entry = _decoded_symbol(int64(window >> uint64(48)), tables, number)
            if entry == 0:
                return _FAILED
            bits, coefficients = _skip_of(entry)
        # Loading from the old place does not have to wait for the look-up, and still leaves 26 bits.
        window = _window(plain, place) << uint64(bits)
        place, coefficient = place + bits, coefficient + coefficients
    return place if coefficient % _END_OF_BLOCK <= 64 else _FAILED


@step
def _after_unit(plain: Bytes, size: int, place: int, layout: Numbers, tables: Any, skips: Any, values: Numbers) -> int:
    """Places count unstuffed bits here. Each block begins within `size`, so _SPARE_BYTES bounds its reads."""
    for block in range(layout[_BLOCKS]):
        bits, difference = _difference(
            int64(_window(plain, place) >> uint64(32)), tables, layout[_BLOCK_DC_TABLES + block]
        )
        component, ac_table = layout[_BLOCK_COMPONENTS + block], layout[_BLOCK_AC_TABLES + block]
        values[component] += difference
        if bits == _FAILED or not -1024 <= values[component] < 1024:  # or a new difference might need 12 bits
            return _FAILED
        place = _after_plain_coefficients(plain, place + bits, tables, ac_table, skips[ac_table - 4])
        if not 0 <= place <= 8 * size:
            return _FAILED
    return place


@step
def _restuff(entries: Numbers, start: int, ff_places: NDArray[np.int32]) -> None:
    """Convert rising places in the unstuffed codes that began at byte `start` into places in the file."""
    ffs_before = 0
    for number in range(len(entries)):
        byte = (entries[number] & ((1 << _PLACE_BITS) - 1)) >> 3
        while ffs_before < len(ff_places) and ff_places[ffs_before] < byte:
            ffs_before += 1
        entries[number] += (start + ffs_before) << 3


@kernel(numba.boolean(BYTES, int64[::1]))
def read_layout(data: Bytes, layout: Numbers) -> bool:
    return len(layout) == LAYOUT_SIZE and _read_header(data, layout)


@kernel(int64(BYTES, int64, int64[::1]), allocates=True)
def find_entry_points(data: Bytes, stride: int, entries: Numbers) -> int:
    """Fill `entries`, with `stride` units between two, and return their number.

    0 means that the file cannot be cut. That includes any flaw at which the decoder would so much as warn.
    """
    layout, tables = np.empty(LAYOUT_SIZE, np.int64), np.empty((8, _TABLE_SIZE), np.int32)
    if stride < 1 or not _read_header(data, layout) or not _fill_decoding_tables(data, layout, tables):
        return 0
    rows, columns, restart_rows = layout[_ROWS], layout[_COLUMNS], layout[_RESTART_ROWS]
    if rows * (-(-columns // stride) + 1) > len(entries):  # bounds `count`
        return 0
    skips, filled = np.empty((4, 1 << _SKIP_BITS), np.uint32), 0
    for number in layout[_BLOCK_AC_TABLES : _BLOCK_AC_TABLES + layout[_BLOCKS]]:
        if not filled >> number & 1:
            _fill_skips(tables, number, skips[number - 4])
        filled |= 1 << number
    plain, ff_places = np.empty(len(data) + _SPARE_BYTES, np.uint8), np.empty(len(data) // 2, np.int32)
    count, start, run_rows = 0, layout[_DATA], restart_rows or rows
    for first_row in range(0, rows, run_rows):  # from one marker to the next
        size, ffs, end = _unstuff(data, start, plain, ff_places)
        first, place, values = count, int64(0), np.zeros(3, np.int64)
        for _ in range(min(run_rows, rows - first_row)):
            for column in range(columns):
                if column % stride == 0:
                    entries[count], count = _packed(place, values), count + 1
                place = _after_unit(plain, size, place, layout, tables, skips, values)
                if place == _FAILED:
                    return 0
            entries[count], count = _packed(place, values), count + 1
        marker = _END if first_row + run_rows >= rows else 0xD0 + first_row // run_rows % 8
        if (place + 7) >> 3 != size or _word(data, end) != 0xFF00 | marker:
            return 0
        _restuff(entries[first:count], start, ff_places[:ffs])
        start = end + 2
    return count


# Writing. A writer is the number of bytes written, and the bits that wait for a whole byte with their number.

Writer = tuple[int, int, int]


@step
def _with_bits(out: Bytes, writer: Writer, bits: int, count: int) -> Writer:
    """Write up to 32 bits, which take at most 8 bytes. The callers have checked that there is room."""
    size, waiting, waiting_count = writer
    waiting, waiting_count = (waiting & 0xFF) << count | bits, waiting_count + count
    while waiting_count >= 8:
        waiting_count -= 8
        byte = waiting >> waiting_count & 0xFF
        out[size], out[size + 1] = byte, 0
        size += 2 if byte == 0xFF else 1
    return size, waiting, waiting_count


@step
def _with_words(out: Bytes, writer: Writer, data: Bytes, at: int, last: int) -> tuple[Writer, int]:
    """Copy eight bytes at a time for as long as no stuffing is involved, and return where that ends."""
    size, waiting, shift = writer
    while at + 8 <= last:
        word = _eight_bytes(data, at)
        shifted = uint64(waiting) << uint64(63 - shift) << uint64(1) | word >> uint64(shift)
        if _holds_ff(word) or _holds_ff(shifted):
            break
        for byte in range(8):
            out[uint64(size + byte)] = shifted >> uint64(56 - 8 * byte)
        at, size, waiting = at + 8, size + 8, int64(word)
    return (size, waiting, shift), at


@step
def _with_run(out: Bytes, writer: Writer, data: Bytes, start: int, stop: int) -> Writer:
    """Copy the bits between two places. The size becomes _FAILED if they are no run of `data`, or do not fit."""
    last = stop >> 3
    if not 0 <= start <= stop or last >= len(data) or writer[0] + 2 * (last - (start >> 3)) + 32 > len(out):
        return _FAILED, 0, 0
    if start >> 3 == last:
        return _with_bits(out, writer, _bits_at(data, start) >> (32 - (stop - start)), stop - start)
    head_bits = 8 - (start & 7)
    writer = _with_bits(out, writer, _bits_at(data, start) >> (32 - head_bits), head_bits)
    at = _advanced(data, start, head_bits) >> 3
    while at < last:
        writer, at = _with_words(out, writer, data, at, last)
        after_word = min(at + 8, last)
        while at < after_word:
            byte = _byte(data, at)
            writer = _with_bits(out, writer, byte, 8)
            at += 2 if byte == 0xFF else 1
    return _with_bits(out, writer, _byte(data, last) >> (8 - (stop & 7)), stop & 7)


@step
def _with_difference(out: Bytes, writer: Writer, difference: int, codes: Numbers) -> Writer:
    size = 0
    while abs(difference) >> size:
        size += 1
    if size >= _DC_SIZES or writer[0] + 16 > len(out):
        return _FAILED, 0, 0
    value = difference if difference >= 0 else difference + (1 << size) - 1
    return _with_bits(out, writer, (codes[size] & 0xFFFF) << size | value, (codes[size] >> 16) + size)


@step
def _append(out: Bytes, size: int, source: Any, start: int, stop: int) -> int:
    if size == _FAILED or not 0 <= start <= stop <= len(source) or size + stop - start > len(out):
        return _FAILED
    for offset in range(stop - start):
        out[size + offset] = source[start + offset]
    return size + stop - start


@step
def _append_words(out: Bytes, size: int, first: int, second: int) -> int:
    if size == _FAILED or size + 4 > len(out):
        return _FAILED
    out[size], out[size + 1], out[size + 2], out[size + 3] = first >> 8, first & 0xFF, second >> 8, second & 0xFF
    return size + 4


@step
def _append_table(out: Bytes, size: int, source: Any, start: int, length: int) -> int:
    return _append(out, _append_words(out, size, 0xFF00 | _HUFFMAN, length + 2), source, start, start + length)


@allocating_step
def _write_header(data: Bytes, layout: Numbers, height: int, width: int, out: Bytes, dc_codes: Any) -> int:
    """Keep what decides the pixels, with the new size and complete DC tables. Return the bytes written."""
    size, at = _append(out, int64(0), data, int64(0), int64(2)), int64(2)
    while at < layout[_SCAN] and size != _FAILED:
        marker, end = _byte(data, at + 1), at + 2 + _word(data, at + 2)
        if at == layout[_FRAME]:
            size = _append(out, size, data, at, at + 5)
            size = _append_words(out, size, height, width)
            size = _append(out, size, data, at + 9, end)
        elif marker in (_QUANTISATION, _APP0, _APP14):
            size = _append(out, size, data, at, end)
        at = end
    written, definition = 0, np.empty(17 + _DC_SIZES, np.uint8)
    for block in range(layout[_BLOCKS]):
        dc_table, ac_table = layout[_BLOCK_DC_TABLES + block], layout[_BLOCK_AC_TABLES + block]
        if not written >> dc_table & 1:
            length = _complete_dc_table(data, layout[_TABLES + dc_table], definition, dc_codes[dc_table])
            size = _append_table(out, size, definition, int64(0), length)
        if not written >> ac_table & 1:
            at = layout[_TABLES + ac_table]
            size = _append_table(out, size, data, at, 17 + _symbol_count(data, at))
        written |= 1 << dc_table | 1 << ac_table
    return _append(out, size, data, layout[_SCAN], layout[_DATA])


@step
def _with_first_unit(
    out: Bytes, writer: Writer, data: Bytes, place: int, layout: Numbers, tables: Any, dc_codes: Any, gaps: Numbers
) -> tuple[Writer, int]:
    """Write a row's first unit, and return the place after it.

    The decoder comes from the end of the row above, so each component's first difference grows by its gap from there.
    """
    for block in range(layout[_BLOCKS]):
        component, dc_table = layout[_BLOCK_COMPONENTS + block], layout[_BLOCK_DC_TABLES + block]
        bits, difference = _difference(_bits_at(data, place), tables, dc_table)
        writer = _with_difference(out, writer, difference + gaps[component], dc_codes[dc_table])
        gaps[component] = 0
        if bits == _FAILED or writer[0] == _FAILED:
            return (_FAILED, 0, 0), _FAILED
        start = _advanced(data, place, bits)
        place = _after_coefficients(data, start, tables, layout[_BLOCK_AC_TABLES + block])
        writer = _with_run(out, writer, data, start, place)
        if writer[0] == _FAILED:
            break
    return writer, place


@kernel(
    int64(BYTES, numba.types.Array(int64, 1, "C", readonly=True), int64, int64, int64, int64, int64, numba.uint8[::1]),
    allocates=True,
)
def cut(data: Bytes, entries: Numbers, stride: int, top: int, bottom: int, left: int, right: int, out: Bytes) -> int:
    """Write the JPEG of some rows of units, between two of each row's entry points. Return its bytes, or 0."""
    layout, tables = np.empty(LAYOUT_SIZE, np.int64), np.empty((8, _TABLE_SIZE), np.int32)
    if not 0 < stride < 1 << 16 or not _read_header(data, layout) or not _fill_decoding_tables(data, layout, tables):
        return 0
    per_row = -(-layout[_COLUMNS] // stride) + 1
    if not 0 <= top < bottom <= layout[_ROWS] or not 0 <= left < right < per_row or bottom * per_row > len(entries):
        return 0
    height = min(layout[HEIGHT], bottom * layout[UNIT_HEIGHT]) - top * layout[UNIT_HEIGHT]
    width = min(layout[WIDTH], right * stride * layout[UNIT_WIDTH]) - left * stride * layout[UNIT_WIDTH]
    dc_codes = np.zeros((4, _DC_SIZES), np.int64)
    writer = _write_header(data, layout, height, width, out, dc_codes), 0, 0
    gaps, at_row_end = np.zeros(3, np.int64), np.zeros(3, np.int64)
    for row in range(top, bottom):
        if writer[0] == _FAILED:
            return 0
        place = _unpack(entries[row * per_row + left], gaps)
        for component in range(3):
            gaps[component] -= at_row_end[component]
        writer, place = _with_first_unit(out, writer, data, place, layout, tables, dc_codes, gaps)
        if writer[0] != _FAILED:
            writer = _with_run(out, writer, data, place, _unpack(entries[row * per_row + right], at_row_end))
    if writer[0] == _FAILED or writer[0] + 16 > len(out):
        return 0
    padding = -writer[2] & 7
    size = _with_bits(out, writer, (1 << padding) - 1, padding)[0]
    out[size], out[size + 1] = 0xFF, _END
    return size + 2
