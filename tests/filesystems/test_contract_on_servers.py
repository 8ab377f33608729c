import pytest
from support.filesystems import PlaceContract

from jobflow.files.systems import locate


class TestS3(PlaceContract):
    folders_are_prefixes = True
    sets_modes = sets_times = False

    @pytest.fixture
    def place(self, s3_server):
        return locate(s3_server.url, storage_options=s3_server.storage_options)


class TestSftp(PlaceContract):
    awkward_names = (*PlaceContract.awkward_names, "caf\udce9.pdf", "two\nlines", "back\\slash")

    @pytest.fixture
    def place(self, sftp_server):
        return locate(sftp_server.url, storage_options=sftp_server.storage_options)


class TestFtp(PlaceContract):
    publishes = sets_modes = False

    @pytest.fixture(params=["ftp", "ftp-old", "ftps", "ftps-implicit"])
    def place(self, request, make_ftp_server):
        server = make_ftp_server(request.param)
        return locate(server.url, storage_options=server.storage_options)


class TestVsftpd(PlaceContract):
    publishes = sets_modes = sets_times = False

    @pytest.fixture
    def place(self, vsftpd_server):
        return locate(vsftpd_server.url)


class TestSmb(PlaceContract):
    sets_modes = False
    awkward_names = (*PlaceContract.awkward_names, "two\nlines", "..\\back", "a.")

    @pytest.fixture
    def place(self, smb_server):
        return locate(smb_server.url, storage_options=smb_server.storage_options)
