"""The chats of the benchmark. A model wrote these texts for it."""

from typing import NamedTuple

Messages = list[dict[str, str]]

FILE = '''\
import csv
from dataclasses import dataclass
from datetime import date, timedelta

LOAN_DAYS = 14
MAX_LOANS = 5
DAILY_FINE = 0.25


@dataclass
class Book:
    isbn: str
    title: str
    author: str
    copies: int = 1


@dataclass
class Loan:
    isbn: str
    member: str
    due: date


class Library:
    def __init__(self):
        self.books = {}
        self.loans = []

    def load(self, path):
        """Read the catalogue from a CSV file with a header row."""
        with open(path, newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                book = Book(row["isbn"], row["title"], row["author"], int(row["copies"]))
                self.books[book.isbn] = book

    def available(self, isbn):
        """Return how many copies are on the shelf."""
        lent = sum(1 for loan in self.loans if loan.isbn == isbn)
        return self.books[isbn].copies - lent

    def borrow(self, isbn, member, today):
        if isbn not in self.books:
            raise KeyError(f"unknown book: {isbn}")
        if self.available(isbn) < 1:
            raise ValueError("every copy is on loan")
        held = [loan for loan in self.loans if loan.member == member]
        if len(held) >= MAX_LOANS:
            raise ValueError(f"{member} has too many books")
        loan = Loan(isbn, member, today + timedelta(days=LOAN_DAYS))
        self.loans.append(loan)
        return loan

    def give_back(self, loan, today):
        """Close the loan and return the fine, if there is one."""
        self.loans.remove(loan)
        days_late = max((today - loan.due).days, 0)
        return round(days_late * DAILY_FINE, 2)

    def search(self, words):
        wanted = words.lower().split()
        found = []
        for book in self.books.values():
            text = f"{book.title} {book.author}".lower()
            if all(word in text for word in wanted):
                found.append(book)
        return sorted(found, key=lambda book: book.title)
'''


class Edit(NamedTuple):
    instruction: str
    old: str
    new: str

    @property
    def messages(self) -> Messages:
        request = f"{self.instruction} Reply with the whole file, and change nothing else."
        return [{"role": "user", "content": f"```python\n{FILE}```\n\n{request}"}]

    def is_made_in(self, answer: str) -> bool:
        """Whether it has every line of the edited file, blank ones aside, and only once."""
        edited = _without_blank_lines(FILE.replace(self.old, self.new))
        return edited in _without_blank_lines(answer) and len(answer) < 1.2 * len(FILE)


def _without_blank_lines(text: str) -> str:
    return "\n".join(filter(str.strip, text.splitlines()))


# Runs take turns among them, since a server may draft from its earlier answers.
EDITS = (
    Edit("Change LOAN_DAYS from 14 to 21.", "LOAN_DAYS = 14", "LOAN_DAYS = 21"),
    Edit("Change DAILY_FINE from 0.25 to 0.4.", "DAILY_FINE = 0.25", "DAILY_FINE = 0.4"),
    Edit("Change MAX_LOANS from 5 to 8.", "MAX_LOANS = 5", "MAX_LOANS = 8"),
)

# Prose in the context offers matches that lead nowhere, which is what costs a drafter.
_SAMPLE = (
    "The ferry left at six, and by the time that it reached the middle of the sound the fog had "
    "closed in behind it. Marta stood at the rail with her hands in the pockets of her father's "
    "coat. She had not been to the island since she was a girl, and she was not sure that anyone "
    "there would know her name. In her bag was a letter from a lawyer, a key to a house that she "
    "had never seen, and enough bread and cheese for two days. An old man on the bench beside her "
    "was mending a net. He looked up once, as if he had heard something, and then went back to his "
    "work. When the engine slowed, she could hear a bell somewhere in front of them, and the sound "
    "of water on stones. It was nearly dark when they tied up. There was no one on the pier but a "
    "boy with a lantern, who asked if she was the one who had come about the bees. She said that "
    "she did not know anything about bees. He nodded, picked up her bag, and started up the hill."
)
_SUBJECTS = (
    "a baker who loses her sense of smell",
    "two brothers who find a map in a piano",
    "a night guard at a museum of clocks",
    "a doctor who is snowed in at a railway station",
    "a girl who teaches a crow to count",
    "the last day of a travelling circus",
    "an astronomer who inherits a vineyard",
    "a translator who makes one deliberate mistake",
)
STORIES: list[Messages] = [
    [
        {"role": "system", "content": f"You are a novelist. You once wrote this:\n\n{_SAMPLE}"},
        {"role": "user", "content": f"Write a long, new story about {subject}."},
    ]
    for subject in _SUBJECTS
]
