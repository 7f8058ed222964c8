"""`train_filter` and `keep_classes`, applied to each sample of a stream as it passes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from wdsmodule.config.conditions import Condition
from wdsmodule.dataset.joins import either
from wdsmodule.dataset.selection import column_of_values, scalar_in
from wdsmodule.errors import Ambiguous, ConfigError, listed
from wdsmodule.formats.source import ALL_BYTES, Wanted
from wdsmodule.sample import BadSample
from wdsmodule.schema import advice
from wdsmodule.schema.columns import Example, Schema, wanted_fields
from wdsmodule.schema.places import Record, measured
from wdsmodule.schema.probe import Probe


class StreamChoice:
    def __init__(self, conditions: Sequence[Condition], labels: Collection[int] | None) -> None:
        self._tests = [(condition, column_of_values(condition.key)) for condition in conditions]
        self._labels = None if labels is None else set(labels)
        self.is_set = bool(conditions) or labels is not None

    def wanted(self, schema: Schema) -> Wanted:
        (of_filters,) = wanted_fields([place for _, column in self._tests for place in column.places], 0, ALL_BYTES)
        (of_batches,) = schema.wanted()
        return either(of_batches, of_filters) if self._tests else of_batches

    def _verdicts(self, record: Record) -> Iterator[tuple[Condition, bool | None]]:
        for condition, column in self._tests:
            try:
                yield condition, condition.test(measured(record, partial(scalar_in, column)))
            except Ambiguous as error:
                raise ConfigError(f"{record.sample.origin}: {condition.key!r} {error}") from None

    def refuse_unknown_keys(self, probe: Probe) -> None:
        verdicts = [verdict for record in probe.records for verdict in self._verdicts(record)]
        for condition, _ in self._tests:
            if probe.records and all(passes is None for tested, passes in verdicts if tested is condition):
                raise ConfigError(
                    f"{probe.origin}: none of the first samples has a {condition.key!r} to compare with "
                    f"{condition.value!r}. Filter on one of {listed(advice.value_keys(probe.records[0]), 40)}."
                )

    def example(self, record: Record, schema: Schema) -> Example | BadSample | None:
        """Return None for a sample that is not chosen."""
        if not all(passes for _, passes in self._verdicts(record)):
            return None
        example = schema.example(record)
        is_kept = self._labels is None or isinstance(example, BadSample) or example.target.value in self._labels
        return example if is_kept else None
