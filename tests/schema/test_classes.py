"""The class list follows from the arguments and from what each source says, without reading data."""

from wdsmodule.schema.classes import ClassList, Vocabulary, labeler_for, resolve_classes

NOTHING = ClassList()


def test_a_list_that_holds_all_the_others_keeps_its_order():
    vocabularies = [Vocabulary("a", ["cat"], by_name=True), Vocabulary("b", ["dog", "cat"])]

    assert resolve_classes(NOTHING, vocabularies) == ClassList(["dog", "cat"], 2)


def test_numbers_are_counted_only_if_every_source_was_read():
    read = Vocabulary.of_labels("a", {"0": 5, "4": 1, "oops": 1})

    assert resolve_classes(NOTHING, [read]) == ClassList(None, 5)
    assert resolve_classes(NOTHING, [read, Vocabulary("remote")]) == NOTHING


def test_numbers_that_stand_for_another_list_are_translated():
    labeler = labeler_for(Vocabulary("val", ["dog"]), ClassList(["cat", "dog"], 2), NOTHING)

    assert labeler("0") == 1
