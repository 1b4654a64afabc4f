"""The demo's diseases. This table is model-written and not clinically reviewed.

Several diseases share their complaints on purpose. Some are told apart only by the history, and
some not at all, so that a model has something to learn and something to abstain on.
"""

from typing import NamedTuple


class Lab(NamedTuple):
    code: str  # LOINC
    title: str
    unit: str
    low: float
    high: float


CRP = Lab("1988-5", "CRP", "mg/L", 0.2, 5)
GLUCOSE = Lab("2345-7", "Glucose", "mg/dL", 70, 110)
HAEMOGLOBIN = Lab("718-7", "Haemoglobin", "g/dL", 12, 16.5)
LEUKOCYTES = Lab("6690-2", "Leukocytes", "10*3/uL", 4, 10)
BNP = Lab("30934-4", "BNP", "pg/mL", 5, 100)
TSH = Lab("3016-3", "TSH", "m[IU]/L", 0.4, 4)
URATE = Lab("3084-1", "Urate", "mg/dL", 3, 7)
LABS = (CRP, GLUCOSE, HAEMOGLOBIN, LEUKOCYTES, BNP, TSH, URATE)


class Condition(NamedTuple):
    code: str
    title: str
    weight: float  # Acute: the relative frequency of visits. Chronic: the prevalence.
    symptoms: str
    sign: str
    drug: str
    chronic: bool = False
    ages: tuple[int, int] = (18, 90)
    lab: tuple[Lab, float] | None = None  # The test, and its typical value in this disease.
    report: tuple[str, str] | None = None  # A study, and its conclusion.


_BREATHLESS = "shortness of breath|cough at night|tight chest|gets tired on the stairs"
_JOINT = "painful knee|swollen joint|hard to walk|stiff joint"
_TIRED = "tired all the time|weakness|hard to concentrate"

# fmt: off
CONDITIONS = (
    Condition("J45.9", "Asthma", 0.18, f"{_BREATHLESS}|wheezing", "scattered wheezes", "salbutamol inhaler", chronic=True),
    Condition("J44.9", "Chronic obstructive pulmonary disease", 0.13, f"{_BREATHLESS}|morning sputum", "prolonged expiration", "tiotropium", chronic=True, ages=(50, 90), report=("Spirometry", "Fixed airflow obstruction")),
    Condition("I50.9", "Heart failure", 0.25, f"{_BREATHLESS}|swollen ankles", "crackles at both bases", "furosemide", chronic=True, ages=(55, 90), lab=(BNP, 600), report=("Echocardiogram", "Reduced ejection fraction")),
    Condition("I10", "Essential hypertension", 0.18, "headache|dizziness|pounding in the temples|spots before the eyes|high readings at home", "blood pressure 170/100", "lisinopril", chronic=True, ages=(40, 90)),
    Condition("G43.9", "Migraine", 0.08, "headache|nausea|pounding in the temples|spots before the eyes|light hurts the eyes", "no focal deficit", "sumatriptan", chronic=True, ages=(18, 60)),
    Condition("E11.9", "Type 2 diabetes", 0.12, "very thirsty|passing urine often|dry mouth|blurred vision|tired all the time", "overweight", "metformin", chronic=True, ages=(40, 90), lab=(GLUCOSE, 210)),
    Condition("E03.9", "Hypothyroidism", 0.06, f"{_TIRED}|always feels cold|gaining weight", "dry skin and a slow pulse", "levothyroxine", chronic=True, lab=(TSH, 14)),
    Condition("D50.9", "Iron deficiency anaemia", 0.06, f"{_TIRED}|dizziness|brittle nails", "pale conjunctivae", "ferrous sulfate", chronic=True, lab=(HAEMOGLOBIN, 9)),
    Condition("F32.9", "Depressive episode", 0.06, f"{_TIRED}|low mood|no interest in anything", "flat affect", "sertraline", chronic=True),
    Condition("F41.1", "Generalized anxiety disorder", 0.06, "constant worry|palpitations|cannot sleep|restless", "tense, with a fine tremor", "escitalopram", chronic=True),
    Condition("I48.9", "Atrial fibrillation", 0.1, "palpitations|irregular heartbeat|dizziness|fluttering in the chest", "irregular pulse", "apixaban", chronic=True, ages=(55, 90), report=("ECG", "No P waves, irregular rhythm")),
    Condition("M10.9", "Gout", 0.08, f"{_JOINT}|red hot big toe", "one hot swollen joint", "allopurinol", chronic=True, ages=(35, 90), lab=(URATE, 9.5)),
    Condition("M17.9", "Osteoarthritis of the knee", 0.12, f"{_JOINT}|knee creaks", "crepitus in the knee", "diclofenac gel", chronic=True, ages=(50, 90), report=("Knee X-ray", "Narrowed joint space")),
    Condition("K21.9", "Gastro-oesophageal reflux disease", 0.07, "heartburn|sour taste|upper belly pain|worse lying down", "soft abdomen", "omeprazole", chronic=True),
    Condition("J30.4", "Allergic rhinitis", 0.07, "sneezing|runny nose|itchy eyes|blocked nose", "pale swollen turbinates", "cetirizine", chronic=True),
    Condition("J06.9", "Acute upper respiratory infection", 9, "runny nose|sore throat|cough|sneezing|mild fever", "red throat, clear lungs", "paracetamol"),
    Condition("J03.9", "Acute tonsillitis", 4, "sore throat|painful to swallow|fever|swollen neck glands", "exudate on the tonsils", "penicillin V", ages=(18, 55), lab=(LEUKOCYTES, 14)),
    Condition("J01.9", "Acute sinusitis", 3, "blocked nose|pain in the face|thick green discharge from the nose|headache", "tender over the sinuses", "mometasone spray"),
    Condition("J20.9", "Acute bronchitis", 4, "cough|coughing up phlegm|mild fever|sore chest from coughing", "rhonchi that clear on coughing", "guaifenesin"),
    Condition("J18.9", "Pneumonia", 3, "cough|high fever|coughing up phlegm|pain on breathing in|chills", "crackles at one base", "amoxicillin", lab=(CRP, 90), report=("Chest X-ray", "Lower lobe consolidation")),
    Condition("J11.1", "Influenza", 4, "high fever|aching muscles|chills|cough|headache", "flushed, clear lungs", "oseltamivir"),
    Condition("H66.9", "Otitis media", 3, "earache|muffled hearing|fever|ear feels full", "red bulging eardrum", "amoxicillin"),
    Condition("H10.9", "Conjunctivitis", 3, "red eye|sticky eyelids|gritty feeling in the eye|itchy eyes", "injected conjunctiva", "chloramphenicol drops"),
    Condition("N30.0", "Acute cystitis", 5, "burning when passing urine|passing urine often|lower belly pain|cloudy urine", "tender above the pubis", "nitrofurantoin"),
    Condition("N20.0", "Calculus of kidney", 2, "severe pain in the flank|blood in the urine|nausea|pain spreads to the groin", "tender renal angle", "tamsulosin", report=("Renal ultrasound", "Stone in the renal pelvis")),
    Condition("A09.9", "Gastroenteritis", 5, "diarrhoea|vomiting|belly cramps|nausea|mild fever", "active bowel sounds", "oral rehydration salts"),
    Condition("K29.7", "Gastritis", 3, "upper belly pain|nausea|bloating|worse after meals", "tender epigastrium", "omeprazole"),
    Condition("M54.5", "Low back pain", 6, "lower back pain|worse on bending|began after lifting|stiff back", "paraspinal muscle spasm", "ibuprofen"),
    Condition("G44.2", "Tension-type headache", 3, "headache|feels like a band around the head|stiff shoulders|under stress at work", "tender scalp muscles", "paracetamol"),
    Condition("L30.9", "Dermatitis", 3, "itchy rash|dry scaly skin|red patches on the hands|cracked skin", "excoriated red plaques", "hydrocortisone cream"),
)
# fmt: on

PARAPHRASES = {
    "shortness of breath": "breathless|short of breath|difficulty breathing|cannot catch my breath",
    "cough": "dry cough|coughing a lot|persistent cough",
    "coughing up phlegm": "productive cough|cough with yellow sputum|bringing up mucus",
    "tight chest": "chest tightness|pressure in the chest",
    "wheezing": "wheezy|whistling when breathing",
    "swollen ankles": "swelling of the legs|puffy feet",
    "headache": "head hurts|terrible headache|pain in the head|throbbing headache",
    "dizziness": "dizzy|lightheaded|room is spinning",
    "nausea": "feels sick|nauseous|queasy",
    "light hurts the eyes": "sensitive to light and noise|photophobia",
    "very thirsty": "increased thirst|drinking water all day",
    "passing urine often": "frequent urination|keeps needing the toilet|needs to pee all the time",
    "burning when passing urine": "painful urination|it burns when I pee|dysuria|stings to urinate",
    "tired all the time": "fatigue|exhausted|constant tiredness",
    "low mood": "feeling depressed|sad and hopeless",
    "constant worry": "anxious|nervous and on edge",
    "cannot sleep": "insomnia|trouble falling asleep",
    "palpitations": "heart is racing|heart pounding",
    "painful knee": "knee pain|right knee hurts|ache in the left knee",
    "heartburn": "acid reflux|burning behind the breastbone",
    "upper belly pain": "stomach ache|epigastric pain|pain in the upper abdomen",
    "belly cramps": "abdominal cramps|stomach cramps",
    "runny nose": "streaming nose|nasal discharge|caught a cold",
    "blocked nose": "nasal congestion|stuffy nose",
    "sore throat": "throat hurts|scratchy throat|throat pain",
    "fever": "high temperature|feverish",
    "high fever": "temperature of 39|burning up",
    "aching muscles": "body aches|muscle pain all over",
    "earache": "ear pain|left ear hurts|pain in the right ear",
    "diarrhoea": "diarrhea|loose watery stools",
    "vomiting": "throwing up|vomited twice",
    "lower back pain": "backache|low back hurts|lumbar pain",
    "itchy rash": "itching skin|rash on the arms",
}

OPENINGS = (
    "",
    "",
    "",
    "complains of",
    "patient reports",
    "I have had",
    "presents with",
    "has been having",
)

VAGUE_COMPLAINTS = (
    "feels unwell",
    "not feeling right",
    "no energy",
    "poor appetite",
    "sleeps badly",
)
"""Nonspecific complaints. Some visits have no others."""

DURATIONS = (
    "since yesterday",
    "for two days",
    "for three days",
    "for a week",
    "for some weeks",
    "since Monday",
    "since this morning",
    "for several months",
    "and it is getting worse",
    "which started last night",
)
NOTES = ("Advised rest and fluids.", "Treatment explained.", "To return if it gets worse.")
