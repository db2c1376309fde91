"""The output of `rota doctor`."""


def test_doctor_shows_an_error_of_two_lines_as_text(lab):
    found = lab("doctor", env={"ROTA_HOME": None, "ROTA_POD_IP": "127.0.0.1"}, status=1).stdout
    assert "by itself. Set ROTA_URL" in found
