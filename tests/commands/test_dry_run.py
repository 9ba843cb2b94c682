import pytest

from graftwork.cli import main


@pytest.mark.parametrize("command", ["bench", "chat"])
def test_a_served_name_is_not_taken_for_a_checkpoint(command, tmp_path, capsys):
    flags = [command, "--model", str(tmp_path / "served"), "--dry-run"]
    assert main([*flags, "--url", "http://127.0.0.1:1"]) == 0
    assert main(flags) != 0
    assert "served" in capsys.readouterr().err
