"""The works that the theorems come from."""

import re
import unicodedata
from typing import NamedTuple

_VENUES = {"inproceedings": "booktitle", "article": "journal", "book": "publisher", "misc": "howpublished"}
_ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u030c": "v", "\u0327": "c"}


class Publication(NamedTuple):
    """`authors` are 'Family, Given', joined by ' and '. `kind` is BibTeX's, and says what sort of name `venue` is."""

    authors: str
    year: int
    title: str
    venue: str
    kind: str = "inproceedings"

    @property
    def cited(self) -> str:
        *others, last = (name.split(",")[0] for name in self.authors.split(" and "))
        names = f"{others[0]} et al." if len(others) > 2 else " and ".join(filter(None, (", ".join(others), last)))
        return f"{names} {self.year}"

    def bibtex(self, key: str) -> str:
        """In ASCII, which BibTeX needs to sort and shorten names. The braces keep a title's capitals."""
        title = f"{{{self.title}}}"
        fields = {"author": self.authors, "title": title, _VENUES[self.kind]: self.venue, "year": self.year}
        lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
        accented = unicodedata.normalize("NFD", f"@{self.kind}{{{key},\n{lines}}}")
        letter = f"(.)([{''.join(_ACCENTS)}])"
        return re.sub(letter, lambda found: f"{{\\{_ACCENTS[found[2]]}{{{found[1]}}}}}", accented)


# The authors and title of each work, by kind and venue. A key ends in the year.
_WORKS = {
    ("inproceedings", "Advances in Neural Information Processing Systems"): {
        "aminian2021": (
            "Aminian, Gholamali and Bu, Yuheng and Toni, Laura and Rodrigues, Miguel and Wornell, Gregory",
            "An exact characterization of the generalization error for the Gibbs algorithm",
        ),
        "dziugaite2018": (
            "Dziugaite, Gintare Karolina and Roy, Daniel M.",
            "Data-dependent PAC-Bayes priors via differential privacy",
        ),
        "haghifam2020": (
            "Haghifam, Mahdi and Negrea, Jeffrey and Khisti, Ashish and Roy, Daniel M. and Dziugaite, Gintare Karolina",
            "Sharpened generalization bounds based on conditional mutual information and an application to noisy, "
            "iterative algorithms",
        ),
        "harutyunyan2021": (
            "Harutyunyan, Hrayr and Raginsky, Maxim and Ver Steeg, Greg and Galstyan, Aram",
            "Information-theoretic generalization bounds for black-box learning algorithms",
        ),
        "hellstrom2022": (
            "Hellström, Fredrik and Durisi, Giuseppe",
            "A new family of generalization bounds using samplewise evaluated CMI",
        ),
        "langford2001": ("Langford, John and Caruana, Rich", "(Not) bounding the true error"),
        "lotfi2022": (
            "Lotfi, Sanae and Finzi, Marc and Kapoor, Sanyam and Potapczynski, Andres and Goldblum, Micah and "
            "Wilson, Andrew Gordon",
            "PAC-Bayes compression bounds so tight that they can explain generalization",
        ),
        "mhammedi2019": (
            "Mhammedi, Zakaria and Grünwald, Peter and Guedj, Benjamin",
            "PAC-Bayes un-expected Bernstein inequality",
        ),
        "negrea2019": (
            "Negrea, Jeffrey and Haghifam, Mahdi and Dziugaite, Gintare Karolina and Khisti, Ashish and Roy, Daniel M.",
            "Information-theoretic generalization bounds for SGLD via data-dependent estimates",
        ),
        "rammal2022": (
            "Rammal, Mohamad Rida and Achille, Alessandro and Golatkar, Aditya and Diggavi, Suhas and Soatto, Stefano",
            "On leave-one-out conditional mutual information for generalization",
        ),
        "wang2021": (
            "Wang, Hao and Huang, Yizhe and Gao, Rui and Calmon, Flavio P.",
            "Analyzing the generalization capability of SGLD using properties of Gaussian channels",
        ),
        "xu2017": (
            "Xu, Aolin and Raginsky, Maxim",
            "Information-theoretic analysis of generalization capability of learning algorithms",
        ),
    },
    ("inproceedings", "IEEE International Symposium on Information Theory"): {
        "banerjee2021": (
            "Banerjee, Pradeep Kr. and Montúfar, Guido",
            "Information complexity and generalization bounds",
        ),
        "haghifam2022": (
            "Haghifam, Mahdi and Moran, Shay and Roy, Daniel M. and Dziugaite, Gintare Karolina",
            "Understanding generalization via leave-one-out conditional mutual information",
        ),
        "pensia2018": (
            "Pensia, Ankit and Jog, Varun and Loh, Po-Ling",
            "Generalization error bounds for noisy, iterative algorithms",
        ),
    },
    ("inproceedings", "International Conference on Machine Learning"): {
        "buzaglo2024": (
            "Buzaglo, Gon and Harel, Itamar and Nacson, Mor Shpigel and Brutzkus, Alon and Srebro, Nathan and "
            "Soudry, Daniel",
            "How uniform random weights induce non-uniform bias: typical interpolating neural networks generalize "
            "with narrow teachers",
        ),
        "wang2023": (
            "Wang, Ziqiao and Mao, Yongyi",
            "Tighter information-theoretic generalization bounds from supersamples",
        ),
    },
    ("inproceedings", "International Conference on Artificial Intelligence and Statistics"): {
        "dziugaite2025": (
            "Dziugaite, Gintare Karolina and Roy, Daniel M.",
            "The size of teachers as a measure of data complexity: PAC-Bayes excess risk bounds and scaling laws",
        )
    },
    ("inproceedings", "Conference on Learning Theory"): {
        "grunwald2021": (
            "Grünwald, Peter and Steinke, Thomas and Zakynthinou, Lydia",
            "PAC-Bayes, MAC-Bayes and conditional mutual information: fast rate bounds that handle general VC classes",
        ),
        "mcallester1999": ("McAllester, David A.", "PAC-Bayesian model averaging"),
        "mcallester2003": ("McAllester, David A.", "Simplified PAC-Bayesian margin bounds"),
        "neu2021": (
            "Neu, Gergely and Dziugaite, Gintare Karolina and Haghifam, Mahdi and Roy, Daniel M.",
            "Information-theoretic generalization bounds for stochastic gradient descent",
        ),
        "steinke2020": (
            "Steinke, Thomas and Zakynthinou, Lydia",
            "Reasoning about generalization via conditional mutual information",
        ),
    },
    ("article", "IEEE Journal on Selected Areas in Information Theory"): {
        "bu2020": (
            "Bu, Yuheng and Zou, Shaofeng and Veeravalli, Venugopal V.",
            "Tightening mutual information-based bounds on generalization error",
        ),
        "hellstrom2020": (
            "Hellström, Fredrik and Durisi, Giuseppe",
            "Generalization bounds via information density and conditional information density",
        ),
    },
    ("book", "Institute of Mathematical Statistics"): {
        "catoni2007": (
            "Catoni, Olivier",
            "PAC-Bayesian supervised classification: the thermodynamics of statistical learning",
        )
    },
    ("article", "Journal of Machine Learning Research"): {
        "langford2005": ("Langford, John", "Tutorial on practical prediction theory for classification"),
        "seeger2002": (
            "Seeger, Matthias",
            "PAC-Bayesian generalisation error bounds for Gaussian process classification",
        ),
    },
    ("misc", "arXiv:cs/0411099"): {"maurer2004": ("Maurer, Andreas", "A note on the PAC Bayesian theorem")},
    ("book", "MIT Press"): {
        "mohri2018": ("Mohri, Mehryar and Rostamizadeh, Afshin and Talwalkar, Ameet", "Foundations of Machine Learning")
    },
    ("article", "IEEE Transactions on Information Theory"): {
        "ordentlich2005": (
            "Ordentlich, Erik and Weinberger, Marcelo J.",
            "A distribution dependent refinement of Pinsker's inequality",
        ),
        "zhang2006": ("Zhang, Tong", "Information-theoretic upper and lower bounds for statistical estimation"),
    },
}
_BY_VENUE = {
    key: Publication(authors, int(key[-4:]), title, venue, kind)
    for (kind, venue), works in _WORKS.items()
    for key, (authors, title) in works.items()
}
SOURCES = dict(sorted(_BY_VENUE.items()))
