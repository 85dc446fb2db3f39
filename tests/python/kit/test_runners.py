"""The kit under each real runner, in a process of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from processes import TIMEOUT_SECONDS, run_script

from flyback.testing import instantiate_parametrized_tests, parametrize

SUMMARIES = {
    "unittest": "FAILED (failures=1, skipped=5, expected failures=1)",
    "pytest": "1 failed, 1 passed, 5 skipped, 1 xfailed",
}


@instantiate_parametrized_tests
class TestRunners:
    @parametrize("runner,base,op", [("unittest", "TestCase", "pytorchs"), ("pytest", "object", "ours")])
    def test_the_printed_command_reruns_one_sample(self, tmp_path, runner, base, op):
        folder, log = tmp_path / "a folder", tmp_path / "log"
        folder.mkdir()
        shutil.copy(Path(__file__).with_name("example_suite.py"), folder / "test_example.py")
        settings = {"EXAMPLE_LOG": str(log), "EXAMPLE_BASE": base, "EXAMPLE_OP": op, "CUDA_VISIBLE_DEVICES": ""}

        def run(command, hash_seed):
            """What it prints, and the values of the samples that it ran."""
            log.write_text("")
            result = subprocess.run(
                command,
                cwd=tmp_path,
                env=os.environ | settings | {"PYTHONHASHSEED": hash_seed},
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
                check=False,
            )
            return result.stdout + result.stderr, log.read_text().splitlines()

        output, ran = run([sys.executable, "-m", runner, *(["discover"] if runner == "unittest" else []), folder], "1")
        assert SUMMARIES[runner] in output
        command = re.search(rf"FLYBACK_TEST_SAMPLE=2 .* -m {runner} .*", output)[0]
        output, reran = run(["sh", "-c", command], "2")
        assert reran == [ran[2]], output
        assert "the sample at index 2" in output


def test_the_kit_is_loaded_on_first_use_and_needs_no_test_runner():
    public = run_script("""
        import sys
        sys.modules.update(pytest=None, expecttest=None)
        import flyback
        assert "torch" not in sys.modules

        class TestFoo:
            def test_bar(self, device):
                print(*sorted(name for name in vars(flyback.testing) if name[0] != "_"))

        flyback.testing.instantiate_device_type_tests(TestFoo, globals())
        TestFooCPU().test_bar_cpu()
    """)
    assert public == (
        "OpInfo SampleInput assert_close assert_compiles dtypes instantiate_device_type_tests "
        "instantiate_parametrized_tests minimize ops parametrize reparametrize subtest"
    )
