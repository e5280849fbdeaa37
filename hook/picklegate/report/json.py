# FORWARD
from picklegate.report import data
from picklegate.suggest import examiner

document = data.document


def file_record(file):  # type: ignore
    return data.file_record(file, examiner.LAST[0])
