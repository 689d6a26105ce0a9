"""No operation goes through the host, which reads at most single numbers."""

from cuda.emulated import emulator
from cuda.test_table import ROWS, run
from ops.rows import each


@each([row for row in ROWS if ".cpu()" not in row.code])
def test_only_counts_and_conditions_come_to_the_host(row):
    with emulator.counting() as gained:
        results = run(row, row.arrays(row.dtypes[0]), "contiguous", "cuda")
    assert gained.bytes_to_host <= 8 * gained.synchronizations
    assert all(result.is_cuda for result in results)
