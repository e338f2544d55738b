"""From a JSON list of texts on stdin, to nlpaug's processor seconds and copies on stdout."""

import json
import sys
import time

from nlpaug.augmenter.char import KeyboardAug
from nlpaug.augmenter.word import RandomWordAug

texts, results = json.load(sys.stdin), {}
for name, augmenter in {
    "typo": KeyboardAug(aug_word_p=0.08, aug_word_max=None, aug_char_max=1, min_char=1),
    "word_swap": RandomWordAug("swap", aug_p=0.03, aug_max=None),
}.items():
    began = time.process_time()
    copies = [augmenter.augment(text)[0] for text in texts]
    results[name] = time.process_time() - began, copies
json.dump(results, sys.stdout)
