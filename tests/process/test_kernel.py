"""How much memory there is to spare, on made-up /proc and /sys trees."""

import pytest

from pytest_xla_isolate._process import kernel

MACHINE = 1000 * 1024


def v2(group, limit, used):
    return {
        f"sys/fs/cgroup/{group}/memory.max": f"{limit}\n",
        f"sys/fs/cgroup/{group}/memory.stat": f"anon {used}\nfile 777\nanon_thp 5\n",
    }


def v1(group, limit, used):
    return {
        f"sys/fs/cgroup/memory/{group}/memory.limit_in_bytes": f"{limit}\n",
        f"sys/fs/cgroup/memory/{group}/memory.stat": f"rss 5\ntotal_cache 777\ntotal_rss {used}\n",
    }


CASES = {
    "no cgroups": ("", {}, MACHINE),
    "no limit": ("0::/a", v2("a", "max", 100), MACHINE),
    "a limit, in which cached files do not count": ("0::/a", v2("a", 900, 100), 800),
    "the machine has less": ("0::/a", v2("a", 2 * MACHINE, 100), MACHINE),
    "a parent has less": ("0::/a/b", v2("a/b", 900, 100) | v2("a", 1000, 700), 300),
    "a parent has more": ("0::/a/b", v2("a/b", 900, 100) | v2("a", 5000, 700), 800),
    "another group's limit": ("0::/a", v2("b", 900, 100), MACHINE),
    "a container's own namespace": ("0::/", v2("", 900, 100), 800),
    "a container's group mounted as the root": ("0::/docker/a", v2("", 900, 100), 800),
    "v1": ("5:cpu:/b\n4:memory:/a\n0::/", v1("a", 900, 100) | v1("b", 200, 100), 800),
    "v1 with no limit": ("4:memory:/a", v1("a", 9223372036854771712, 100), MACHINE),
    "v1 mounted as the root": ("4:memory:/docker/a", v1("", 900, 100), 800),
}


@pytest.mark.parametrize(("groups", "files", "spare"), CASES.values(), ids=CASES)
def test_spare_memory(tmp_path, monkeypatch, groups, files, spare):
    meminfo = "MemTotal:     4000 kB\nMemFree:        10 kB\nMemAvailable: 1000 kB\n"
    for name, text in (
        files | {"proc/meminfo": meminfo, "proc/self/cgroup": groups + "\n"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(kernel, "ROOT", tmp_path)
    assert kernel.spare_memory() == spare


def test_a_kernel_that_tells_nothing_is_not_short_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "ROOT", tmp_path)
    assert kernel.spare_memory() >= 1 << 40
