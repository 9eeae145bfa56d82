"""What differs between ROS 2's distributions."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from citynav.errors import CitynavError
from citynav.ros.dds import CLOSED, CLOSED_PROFILE, PROFILE, robot_environment
from citynav.settings import CONFIG_FOLDER


@pytest.mark.parametrize("name", ["fastdds.xml", "fastdds-network.xml"])
def test_kilteds_profiles_differ_only_in_a_tag(name):
    renamed = (CONFIG_FOLDER / name).read_text().replace("heartbeatPeriod", "heartbeat_period")
    assert (CONFIG_FOLDER / "kilted" / name).read_text() == renamed


@pytest.mark.parametrize(
    "distro, expected",
    [
        ("humble", {"ROS_LOCALHOST_ONLY": "1", "FASTRTPS_DEFAULT_PROFILES_FILE": "/fastdds.xml"}),
        ("jazzy", {"FASTRTPS_DEFAULT_PROFILES_FILE": "/fastdds.xml"}),
        ("kilted", {"FASTDDS_DEFAULT_PROFILES_FILE": "/kilted/fastdds.xml"}),
    ],
)
def test_each_is_closed_by_its_own_variables(distro, expected):
    code = "import json, citynav.ros.dds as e; print(json.dumps(e.CLOSED))"
    environment = os.environ | {"ROS_DISTRO": distro}
    closed = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert expected == {
        name: value.rpartition("/config")[2]
        for name, value in closed.items()
        if value and name.endswith(("PROFILES_FILE", "ONLY"))
    }


def test_a_copy_of_our_profile_is_accepted_and_a_changed_one_refused(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(PROFILE, shutil.copy(CLOSED_PROFILE, "mine.xml"))
    assert robot_environment(False) == CLOSED and not caplog.text
    (tmp_path / "mine.xml").write_text("<profiles/>")
    with pytest.raises(CitynavError, match=PROFILE):
        robot_environment(False)
