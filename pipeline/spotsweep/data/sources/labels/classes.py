"""One class for each image. Its label is the cell as it stands."""

from spotsweep.data.listing import Listing
from spotsweep.data.sources.advice import how_to_set, some_of
from spotsweep.data.sources.labels.checks import note_unlabelled, refuse_tag_settings, refuse_two_spellings
from spotsweep.data.sources.labels.numbers import is_number, whole_number
from spotsweep.spec.config import Data


def read_classes(listing: Listing, data: Data) -> None:
    refuse_tag_settings(listing, data)
    note_unlabelled(listing, listing.blank)
    if not data.check_labels:
        return
    places = listing.places()
    refuse_two_spellings(places, "class")
    if len(places) > 2 and all(map(is_number, places)) and None in map(whole_number, places):
        listing.notes.append(
            f"Each of the numbers {some_of(sorted(places), 4)} is a class. "
            f"To predict the number instead, {how_to_set({'task': 'regression'})}."
        )
