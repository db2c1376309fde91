"""`rota backup` and `restore`."""

from pathlib import Path

from tests.support.lab import FOUR_GPUS, Lab


def test_a_live_servers_backup_is_restored_elsewhere_and_to_the_other_kind_of_database(
    lab, database_url, postgres, tmp_path
):
    lab.configure(FOUR_GPUS + (f'database = "{database_url}"\n' if database_url else ""))
    lab("secret", "set", "KEY", stdin="value")
    done = lab.finish(lab.submit("--", "echo", "logged"))["id"]
    waiting = lab.submit("--after", lab.submit("--", "sleep", 999), "--secret", "KEY", "--", "true")
    lab.reach(waiting - 1, "running")
    archive = Path(lab("backup", "--logs").stdout.strip())
    assert archive.stat().st_mode & 0o077 == 0
    assert "server stop" in lab("restore", archive, "--force", status=3).stderr

    (tmp_path / "new").mkdir()
    new = Lab(tmp_path / "new", lab.folder)
    new.configure(
        FOUR_GPUS + ("" if database_url else f'database = "{postgres.new_database()}"\n')
    ).fork_server = lab.fork_server
    try:
        assert "2 live runs, now held" in new.execute(new.program, "restore", archive).stderr
        assert new.logs(done) == "logged\n"
        assert "Held, because it came from a backup" in new.reach(waiting - 1, "pending")["reason"]
        assert new("run", "--secret", "KEY", "--", "printenv", "KEY").stdout == "value\n"
    finally:
        new.close()


def test_restoring_in_place_sets_the_records_aside_and_uses_no_id_again(lab):
    lab("team", "add", "early")
    lab("backup", "saved.tar.gz")
    lab("backup", "saved.tar.gz", status=3)
    assert "no folder 'unmounted'" in lab("backup", "unmounted/", status=4).stderr
    assert "no file 'typo'" in lab("restore", "typo", status=4).stderr
    lab("team", "add", "late")
    later = lab.finish(lab.submit("--", "true"))["id"]
    lab("server", "stop")

    def restore(*words, status=0):
        return lab.execute(lab.program, "restore", *words, status=status).stderr

    (lab.folder / "cut.tar.gz").write_bytes((lab.folder / "saved.tar.gz").read_bytes()[:-4])
    assert "--force" in restore("saved.tar.gz", status=3)
    assert "not a whole backup" in restore("cut.tar.gz", "--force", status=2)
    assert not (lab.home / "backups").exists()
    restore("saved.tar.gz", "--force")
    assert [team["name"] for team in lab.json("team", "list")] == ["early"]
    assert lab.submit("--", "true") == later + 1
    assert list(lab.home.glob("backups/before-restore-*/rota.db"))
