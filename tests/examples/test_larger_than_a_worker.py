import re
import sys

import pytest

from daemons import free_address

pytestmark = pytest.mark.script


def test_the_example_finds_the_clusters_in_a_matrix_that_one_worker_refuses(daemons, pytestconfig):
    script = pytestconfig.rootpath / "examples/larger_than_a_worker.py"
    # `make demo` may be run with the address of a cluster, which this scene leaves alone.
    example = daemons.start([sys.executable, script], env={"AFIELD_ADDRESS": free_address()})
    assert example.wait(100) == 0, example.log
    assert "One worker refuses the matrix" in example.log and "Warning" not in example.log

    count, limit_mib, size_mib = example.expect(
        r"over (\d+) workers of (\d+)MiB, its (\d+)"
    ).groups()
    assert int(size_mib) > int(limit_mib)
    pieces = re.findall(r"([\d,]+) rows, \d+ MiB, on (.+)", example.log)
    assert sum(int(rows.replace(",", "")) for rows, _ in pieces) == 600_000
    assert len({device for _, device in pieces}) == int(count)

    # Four centres span three dimensions, and the rest is noise.
    shares = [float(x) for x in re.findall(r"([\d.]+)%", example.expect("components: .*")[0])]
    assert shares[2] > 4 * shares[3] > 0
    assert float(example.expect(r"k-means puts ([\d.]+)%")[1]) > 99
    assert "with 0 bytes gathered" in example.log
