"""A knowledge base as a TOML file."""

import tomllib
from pathlib import Path

from aida_core.errors import InvalidInputError, NotFoundError
from aida_core.validation import translate_validation_errors
from aida_preprocess.knowledge.schema import KnowledgeBase

SHIPPED_BASE_PATH = Path(__file__).with_name("fevers_of_india.toml")


def read_knowledge_base(path: Path = SHIPPED_BASE_PATH) -> KnowledgeBase:
    try:
        with translate_validation_errors("knowledge base"):
            return KnowledgeBase.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except FileNotFoundError:
        raise NotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path}: not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, InvalidInputError) as error:
        raise InvalidInputError(f"{path}: {error}") from None
