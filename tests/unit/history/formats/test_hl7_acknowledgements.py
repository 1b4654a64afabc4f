import pytest

from aida_history.formats.hl7.acknowledgements import Disposition, build_acknowledgements


def build_message(accept="", application="", kind="ORU^R01"):
    return f"MSH|^~\\&|APP|FAC|AIDA|HQ|20240301||{kind}|m1|P|2.5|||{accept}|{application}".encode()


def test_acknowledgement_swaps_the_parties_and_escapes_its_text():
    [acknowledgement] = build_acknowledgements(build_message(), Disposition.REJECTED, "a|b\rc")
    msh, msa, _ = acknowledgement.split(b"\r")
    assert msh.startswith(b"MSH|^~\\&|AIDA|HQ|APP|FAC|") and b"|ACK^R01^ACK|" in msh
    assert msa == rb"MSA|AE|m1|a\F\b c"
    [unparsed] = build_acknowledgements(b"\xff", Disposition.FAILED, "no")
    assert unparsed.endswith(b"\rMSA|AR||no\r")


@pytest.mark.parametrize(
    ("accept", "application", "expected"),
    [
        # Stored, partly rejected, rejected, failed.
        ("", "", ["AA", "AE", "AE", "AR"]),
        ("AL", "NE", ["CA", "CR", "CR", "CE"]),
        ("AL", "", ["CA", "CR", "CR", "CE"]),
        ("AL", "AL", ["CA AA", "CA AE", "CR", "CE"]),
        ("AL", "ER", ["CA", "CA AE", "CR", "CE"]),
        ("ER", "NE", ["", "CR", "CR", "CE"]),
        ("SU", "NE", ["CA", "", "", ""]),
        ("NE", "AL", ["AA", "AE", "AE", "AR"]),
        ("NE", "SU", ["AA", "", "", ""]),
        ("NE", "NE", ["", "", "", ""]),
    ],
)
def test_codes_follow_msh_15_and_msh_16(accept, application, expected):
    def get_codes(disposition):
        replies = build_acknowledgements(build_message(accept, application), disposition, "")
        return " ".join(reply.partition(b"\rMSA|")[2][:2].decode() for reply in replies)

    assert [get_codes(disposition) for disposition in Disposition] == expected


def test_acknowledgements_do_not_loop():
    assert build_acknowledgements(build_message(kind="ACK"), Disposition.STORED, "") == []
    for reply in build_acknowledgements(build_message("AL", "AL"), Disposition.STORED, ""):
        assert reply.split(b"\r")[0].endswith(b"|NE|NE")
