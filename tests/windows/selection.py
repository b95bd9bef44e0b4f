"""A pytest plugin that chooses the tests for Windows, and skips those among them that cannot run there."""

import fnmatch
import sys
import types

import pytest

PATHS = [
    "tests/catalog/test_keeping.py",
    "tests/catalog/test_lost_records.py",
    "tests/cli",
    "tests/copies/test_mirror.py",
    "tests/copies/test_repair.py",
    "tests/format/test_format.py",
    "tests/format/test_released_folders.py",
    "tests/saving/test_saving.py",
    "tests/sources/test_single_file.py",
    "tests/state/test_load_into.py",
    "tests/storage/test_contract.py",
    "tests/storage/test_open_files.py",
    "tests/tools/test_export.py",
    "tests/values/test_classes.py",
    "tests/values/test_round_trip.py",
    "tests/windows",
    "tests/writing/test_base_and_compression.py",
    "tests/writing/test_borrowing.py",
]

SKIPPED = {
    "it needs fork, a POSIX signal or a limit on file size": [
        "test_a_disk_too_small_for_all_*",
        "test_a_failed_background_write_*",
        "test_a_full_disk_is_named_*",
        "test_a_killed_repair_*",
        "test_each_save_reads_a_fiftieth_*",
        "test_sigkill_*",
        "test_the_thin_parts_are_finite_*",
        "test_what_two_ranks_stored_*",
    ],
    "it needs POSIX modes or file names": [
        "test_files_honour_the_umask",
        "test_overwriting",
        "test_settings_of_every_kind_*",
    ],
    "it expects forward slashes in printed paths": [
        "test_a_mistyped_name_*",
        "test_a_row_for_each_run*",
        "test_data_is_mended_from_any_run_*",
        "test_hard_links_that_stay_damaged_*",
        "test_several_arguments",
        "test_sorting*",
        "test_unreadable_runs_*",
        "test_what_lies_beside_the_runs",
    ],
    "it needs a framework or matplotlib": [
        "test_a_frameworks_folder*",
        "test_odd_curves_are_drawn",
        "test_plot",
        "test_stock_trainers_*",
        "test_transformers_*",
    ],
    "it takes too long under wine": [
        "test_a_background_save_holds_the_state_*",
        "test_a_run_heals_itself_*",
        "test_a_script_that_just_ends_still_commits",
        "test_no_flipped_bit_*",
        "test_training_beside_a_pruner_*",
        "test_twenty_runs_*",
        "test_whatever_*",
    ],
}
"""For each reason, patterns for the names of tests."""

# Some files import these for the sake of a few tests, which are skipped. Empty modules stand in during collection.
ABSENT_MODULES = ["resource", "transformers"]
sys.modules.update({name: types.ModuleType(name) for name in ABSENT_MODULES})


def pytest_configure(config):
    if not config.option.file_or_dir:
        config.args = PATHS


def pytest_collection_modifyitems(items):
    for name in ABSENT_MODULES:
        del sys.modules[name]
    for item in items:
        for reason, patterns in SKIPPED.items():
            if any(fnmatch.fnmatchcase(item.name, pattern) for pattern in patterns):
                item.add_marker(pytest.mark.skip(reason=reason))
