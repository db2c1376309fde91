"""The container runtime that a host gets, with the real apt and stand-ins for the packages."""

from rota.server.features.slurm_provisioning.hosts.shells import source_of
from tests.support.lab_hosts import LabHosts

OFFER = r"""
mkdir -p /srv/debs /srv/$1/DEBIAN /srv/$1/usr/bin; cd /srv/debs
printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: b\n' $1 >/srv/$1/DEBIAN/control
install /bin/true /srv/$1/usr/bin/${1%-container}
dpkg-deb --build /srv/$1 $1.deb && dpkg-scanpackages . >Packages
echo 'deb [trusted=yes] file:/srv/debs ./' >/etc/apt/sources.list; apt-get update
"""
VALUES = "identity=test; packages=(bash); runtimes=(apptainer singularity-container)\n"


def test_a_host_gets_the_first_runtime_that_its_apt_offers_and_no_second(public_path):
    script = f"{source_of('prelude.sh')}{VALUES}{source_of('install.sh')}"
    with LabHosts(public_path) as hosts:
        assert "It runs images." not in hosts.desk(script)
        hosts.desk(OFFER, "singularity-container")
        assert "It runs images." in hosts.desk(script)
        hosts.desk(OFFER, "apptainer")
        hosts.desk(script)
        assert hosts.desk("command -v apptainer singularity") == "/usr/bin/singularity\n"
