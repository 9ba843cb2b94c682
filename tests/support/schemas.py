"""Thirty varied JSON schemas."""

import datetime
import enum
import uuid
from typing import Literal

from pydantic import BaseModel, Field

STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required, **closed}


def array(items, **more):
    return {"type": "array", "items": items, **more}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Address(BaseModel):
    city: str
    postcode: str | None = None


class Customer(BaseModel):
    """Someone who buys."""

    name: str = Field(description="In full")
    address: Address
    colour: Colour


class Review(BaseModel):
    stars: int = Field(ge=1, le=5)
    title: str = Field(max_length=20)


class Cat(BaseModel):
    kind: Literal["cat"]
    indoor: bool


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date


class Task(BaseModel):
    done: bool
    subtasks: list["Task"] = Field(max_length=2)


class Basket(BaseModel):
    fruits: set[Literal["apple", "pear", "plum"]]


SCHEMAS = {
    "flat object": record(name=STRING, age=INTEGER, member=BOOLEAN),
    "optional properties": record(["nickname", "age"], name=STRING, nickname=STRING, age=INTEGER),
    "three levels of nesting": record(user=record(home=record(city=STRING, floor=INTEGER))),
    "array of objects": array(record(id=INTEGER, ok=BOOLEAN), minItems=1, maxItems=3),
    "matrix": array(array(INTEGER, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "tuple": {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 2, "maxItems": 2},
    "map of integers": {"type": "object", "additionalProperties": INTEGER},
    "any object": {"type": "object"},
    "non-ASCII enum": record(city={"enum": ["東京", "Zürich", "Київ", "🌍"]}),
    "non-ASCII names": record(größe=INTEGER, 名前=BOOLEAN),
    "enum of mixed types": record(value={"enum": [1, "one", None, True, 'a "b"\\']}),
    "constants": record(version={"const": 2}, unit={"const": "°C"}),
    "nullable": record(middle_name={"type": ["string", "null"]}),
    "anyOf": record(id={"anyOf": [INTEGER, record(code=STRING)]}),
    "integer bounds": record(level=INTEGER | {"minimum": -5, "exclusiveMaximum": 17}),
    "number bounds": record(share={"type": "number", "minimum": 0.25, "maximum": 0.75}),
    "multipleOf": record(minutes=INTEGER | {"multipleOf": 15, "minimum": 0, "maximum": 120}),
    "string lengths": record(word=STRING | {"minLength": 3, "maxLength": 8}),
    "pattern": record(plate=STRING | {"pattern": r"^[A-Z]{2}-\d{3}$"}),
    "IPv4 format": record(address=STRING | {"format": "ipv4"}),
    "$ref": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=INTEGER, y=INTEGER)}},
    "recursive list": record(value=INTEGER, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "allOf": {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    "not": record(count=INTEGER | {"not": {"const": 0}}),
    "Pydantic: nested, optional, enum": Customer.model_json_schema(),
    "Pydantic: bounds": Review.model_json_schema(),
    "Pydantic: tagged union": Owner.model_json_schema(),
    "Pydantic: UUID and date": Event.model_json_schema(),
    "Pydantic: recursive": Task.model_json_schema(),
    "Pydantic: set": Basket.model_json_schema(),
}
