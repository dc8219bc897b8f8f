"""The worker task of `augment`, which converts a group of files of one store into a shard of another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from asctool.arrays import FloatArray
from asctool.errors import InvalidInputError
from asctool.execution.executor import batch_by_size
from asctool.extraction.offline_augmentation import AugmentationConfig
from asctool.features.delta import STATIC, compute_mwfd
from asctool.features.feature_config import FeatureConfig
from asctool.files.atomic import read_json, write_json
from asctool.files.run_metadata import METADATA_DIRECTORY
from asctool.files.store.index import Store, StoredFile
from asctool.files.store.shards import COPY_PREFIX, IndexEntry, ShardReader, ShardWriter

_INPUT_VALUES_PER_SHARD = 2 << 20


@dataclass(frozen=True)
class AugmentTask:
    """Writes `files` and their new variants to one shard in `output_directory`."""

    files: list[StoredFile]
    input_shards: ShardReader
    feature_config: FeatureConfig
    augmentation: AugmentationConfig
    output_directory: Path
    shard_id: int

    def run(self) -> tuple[list[IndexEntry], list[str]]:
        """Write the shard, unless a previous run completed it without warnings and it is still intact.

        Return its index entries, and a warning for each file whose audio could not be augmented.
        """
        shard = ShardWriter(self.output_directory, self.shard_id)
        record_path = self.output_directory / METADATA_DIRECTORY / f"{shard.path.stem}.json"
        if record_path.exists() and not (record := read_json(record_path))["problems"]:
            entries = [IndexEntry(**row) for row in record["entries"]]
            if ShardReader(self.output_directory).verify_shard(entries):
                return entries, []
        entries = []
        warnings = []
        with shard:
            for file in self.files:
                copies = self.augmentation.augment_file(file, self.feature_config)
                for stretch_entries in file:
                    stretch = self.input_shards.read_stretch(stretch_entries)
                    try:
                        arrays = stretch.arrays | next(copies, {})
                    except (InvalidInputError, OSError) as error:
                        arrays = stretch.arrays
                        warnings.append(f"{stretch_entries[0].file}: has no augmented copies: {error}")
                    entries += shard.add(stretch_entries[0], replace(stretch, arrays=self._add_deltas(arrays)))
        entries = shard.attach_shard_size(entries)
        write_json(record_path, {"entries": [entry.to_dict() for entry in entries], "problems": warnings})
        return entries, warnings

    def _add_deltas(self, arrays: dict[tuple[str, str], FloatArray]) -> dict[tuple[str, str], FloatArray]:
        """Return the MWFD variants of each of `arrays`. Both mappings are keyed by view and variant."""
        return {
            (view, _format_variant_name(variant, mwfd_variant)): array
            for (view, variant), features in arrays.items()
            for mwfd_variant, array in compute_mwfd(
                features, self.feature_config.mwfd, self.feature_config.layout
            ).items()
        }


def group_files_by_shard(store: Store) -> Iterator[list[StoredFile]]:
    """Yield the files of `store` in groups that each fill one output shard. A file is never split."""
    return batch_by_size(store.group_by_file(), _count_values, _INPUT_VALUES_PER_SHARD + 1)


def _count_values(file: StoredFile) -> int:
    return sum(entry.channels * entry.frames * entry.bands for entries in file for entry in entries)


def _format_variant_name(input_variant: str, mwfd_variant: str) -> str:
    """Combine two variant names: `random:speed=1.1` and `delta3` become `random:speed=1.1/delta3`."""
    if not input_variant.startswith(COPY_PREFIX):
        return mwfd_variant
    return input_variant if mwfd_variant == STATIC else f"{input_variant}/{mwfd_variant}"
