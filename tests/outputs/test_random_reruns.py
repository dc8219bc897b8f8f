"""Random file operations and reruns never lose a result without `prune` or a successful `force`."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import soundfile
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import asctool

SAMPLE_RATE = 8000
WAV_HEADER_BYTES = 44
OUTPUTS = {"extract": "store/index.parquet", "predict": "windows.parquet"}
COMMANDS = st.sampled_from(list(OUTPUTS))
INPUTS = st.sampled_from(["A", "B", "AB"])
FILES = st.sampled_from(["A/0.wav", "A/1.wav", "B/0.wav"])


def read_samples(path):
    return Path(path).read_bytes()[WAV_HEADER_BYTES:]


def test_random_file_operations_never_lose_or_misattribute_results(model):
    class MemoryCardMachine(RuleBasedStateMachine):
        """`results` contains the samples that each output must describe. Their count identifies them in a table."""

        @initialize()
        def start(self):
            os.chdir(tempfile.mkdtemp(dir=base_directory))
            self.write_count = 0
            self.results = {command: {} for command in OUTPUTS}
            self.removed_cards = []
            for name in "A/0.wav", "A/1.wav":
                self.write_file(name, keep=0)
            for command in OUTPUTS:
                self.run_command(command, "A", prune=False)

        @rule(name=FILES, keep=st.sampled_from([0, 1]))
        def write_file(self, name, keep):
            """Create or overwrite a file, or append to it."""
            self.write_count += 1
            Path(name).parent.mkdir(exist_ok=True)
            previous = np.frombuffer(read_samples(name) if keep and Path(name).exists() else b"", "<i2")
            new = np.random.default_rng(self.write_count).integers(-3000, 3000, 900 + self.write_count - len(previous))
            soundfile.write(name, np.concatenate([previous, new]).astype("<i2"), SAMPLE_RATE)
            os.utime(name, (self.write_count, self.write_count))

        @rule(name=FILES, size=st.sampled_from([0, WAV_HEADER_BYTES, 1044]))
        def truncate_file(self, name, size):
            if Path(name).exists() and Path(name).stat().st_size > size:
                os.truncate(name, size)

        @rule(name=FILES, target_name=FILES | st.none())
        def move_or_remove_file(self, name, target_name):
            if Path(name).exists():
                Path(target_name or "removed").parent.mkdir(exist_ok=True)
                Path(name).replace(target_name or "removed")

        @rule(directory=st.sampled_from("AB"), reinsert_previous=st.booleans())
        def swap_card(self, directory, reinsert_previous):
            previous_card = self.removed_cards.pop(0) if reinsert_previous and self.removed_cards else None
            if Path(directory).exists():
                self.removed_cards.append(Path(directory).rename(tempfile.mktemp(dir=".")))
            if previous_card:
                previous_card.rename(directory)

        def call_stage(self, command, inputs, **options):
            """Return whether the stage succeeded."""
            try:
                if command == "extract":
                    asctool.extract(list(inputs), "store", stretch_s=1, jobs=1, **options)
                else:
                    asctool.predict(list(inputs), model, windows=True, output=OUTPUTS[command], jobs=1, **options)
            except asctool.AsctoolError, KeyboardInterrupt:
                return False
            return True

        def read_inputs(self, inputs):
            paths = [path for directory in inputs for path in Path(directory).glob("*.wav")]
            return {path.as_posix(): samples for path in paths if (samples := read_samples(path))}

        @rule(command=COMMANDS, inputs=INPUTS, prune=st.sampled_from([False, False, True]))
        def run_command(self, command, inputs, prune):
            audio = self.read_inputs(inputs)
            previous = self.results[command]
            if not audio:
                return
            has_other_audio = any(not samples.startswith(previous.get(name, b"")) for name, samples in audio.items())
            assert self.call_stage(command, inputs, prune=prune) == (prune or not has_other_audio)
            if prune or not has_other_audio:
                retained = {name: samples for name, samples in previous.items() if not prune or Path(name).exists()}
                self.results[command] = retained | audio

        @rule(
            command=COMMANDS,
            inputs=INPUTS,
            failure=st.sampled_from([None, "outputs.journal.Journal.finish", "files.staging.StagingArea.commit"]),
            channel=st.sampled_from([None, None, 2]),
        )
        def run_forced_command(self, command, inputs, failure, channel):
            """It fails if it is interrupted, if the inputs have no audio, or because they have no second channel."""
            audio = self.read_inputs(inputs)
            with ExitStack() as stack:
                if failure:
                    stack.enter_context(mock.patch(f"asctool.{failure}", side_effect=KeyboardInterrupt))
                has_succeeded = self.call_stage(command, inputs, force=True, channel=channel)
            assert has_succeeded == bool(audio and not failure and not channel)
            if has_succeeded:
                self.results[command] = audio

        @invariant()
        def check_outputs(self):
            for command, path in OUTPUTS.items():
                actual = [(row["file"], round(row["end_s"] * SAMPLE_RATE)) for row in pq.read_table(path).to_pylist()]
                assert actual == sorted((name, len(samples) // 2) for name, samples in self.results[command].items())

    base_directory = Path.cwd()
    hypothesis_settings = settings(max_examples=12, stateful_step_count=30, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(MemoryCardMachine, settings=hypothesis_settings)
